// The op's functions that run a step. Each checks its arguments and hands a Step to the back end.
#pragma once

#include "description.hpp"

namespace opsmith::inference {

// A ragged batch without its cache, and the sizes that a Batch does not keep.
struct RaggedBatch {
  Batch batch;
  int64_t table_width = 0;
};

struct Inputs {
  Embedding embedding;
  RopeTable rope;
  int64_t previous_tokens = 0;
  int64_t given_width = 0;
  int64_t frequency_count = 0;  // for one token
};

Handle* make_batch(const Context& context, const Tensor& query_starts, const Tensor& lengths, const Tensor& page_table,
                   int64_t decodes, int64_t max_queries, int64_t max_length);
Handle* make_inputs(const Context& context, const Tensor& tokens, const Tensor& previous, const Tensor& embeddings,
                    const Tensor& positions, const Tensor& frequencies, double amplitude);
int64_t forward_workspace_size(const Context& context, const StackHandle& model, int64_t tokens, int64_t rows);
int64_t forward(const Context& context, const StackHandle& model, const Part<Inputs>& inputs,
                const Part<RaggedBatch>& batch, const Tensor& cache, const Tensor& rows, const Tensor& logits,
                const List<Part<Sampling>>& sampling, const Tensor& workspace);
int64_t forward_with_states(const Context& context, const StackHandle& model, const Part<Inputs>& inputs,
                            const Part<RaggedBatch>& batch, const Tensor& cache, const Tensor& rows,
                            const Tensor& logits, const List<Part<Sampling>>& sampling, const Tensor& workspace,
                            const Tensor& hidden, const Tensor& block_inputs);

// A dense batch of embeddings through the blocks and the final norm.
int64_t workspace_size(const Context& context, const StackHandle& handle, int64_t tokens);
int64_t step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& cache, int64_t past,
             const Tensor& mask, const Tensor& workspace, const Tensor& out, const Tensor& block_inputs);
int64_t rotary_step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                    const Tensor& frequencies, double amplitude, const Tensor& cache, int64_t past, const Tensor& mask,
                    const Tensor& workspace, const Tensor& out, const Tensor& block_inputs);
int64_t hybrid_step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                    const Tensor& frequencies, double amplitude, const List<Tensor>& caches, const List<int64_t>& pasts,
                    const List<Tensor>& masks, const Tensor& workspace, const Tensor& out, const Tensor& block_inputs);

// Takes whole sequences through a stack of one block, in place and without the final norm, and keeps the inputs of its
// four projections.
void trace_block(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                 const Tensor& frequencies, double amplitude, const Tensor& cache, const Tensor& workspace,
                 const List<Tensor>& inputs);

}  // namespace opsmith::inference
