// A model, and one step through it as a list of jobs. That list is the only definition of the forward pass: each back
// end runs it, and a fused kernel is derived from it.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "experts.hpp"
#include "jobs.hpp"

namespace opsmith::inference {

// What a model multiplies by.
struct Scales {
  float table = 1;     // the token table's rows. It is first rounded to the model's type
  float inputs = 1;    // those rows, and given embeddings too
  float residual = 1;  // what a layer adds to the residual stream
  float logits = 1;
};

// Every block has the same width and heads, and there is at least one. Only a language model has tables and a head.
struct Stack {
  std::vector<Block> blocks;
  Norm final_norm;
  Linear token_table;
  Linear position_table;
  Norm head_norm;
  Linear head;
  Scales scales;
  float logit_cap = 0;  // 0 for none
  // Optional: the RoPE of the layers that have a window, in place of the step's.
  const float* local_frequencies = nullptr;
  float local_amplitude = 1;

  int64_t layers() const { return static_cast<int64_t>(blocks.size()); }
  int64_t width() const { return final_norm.width; }
  const Heads& heads() const { return blocks.front().attention.heads; }
};

// Behind an output norm, nothing bounds a layer's values or the residual stream in training. Gemma 3's pass 65,504.
bool has_output_norms(const Stack& stack);
bool has_experts(const Stack& stack);

// A step of up to this many tokens gives each block's input a buffer of its own, so that kernels may overlap. A larger
// one updates one buffer in place.
inline constexpr int64_t kMaxTokensKept = 64;
// A larger step goes through its projections in slices, which bounds the MLP's buffer and the back end's.
inline constexpr int64_t kMaxProjectionTokens = 8192;

// An expert layer's slices also have at most this many slots.
inline constexpr int64_t kMaxSliceSlots = 32768;

// The most tokens in a slice of a step of `tokens`.
int64_t slice_tokens(const Experts& experts, int64_t tokens);

// Calls body(matrices) for each of a block's ordinary projections.
template <class Body>
void for_projections(const Block& block, Body body) {
  const auto& [attention, mlp] = block;
  body(attention.qkv);
  if (mlp.down.rows > 0) body(mlp.up);
  for (const Linear* linear : {&attention.output, &mlp.down, &mlp.experts.router, &mlp.experts.shared_gate}) {
    if (linear->rows > 0) body(Matrices::only(*linear));
  }
}

// Offsets into a step's workspace, in floats. The residual stream comes first.
struct WorkspaceLayout {
  WorkspaceLayout(const Stack& stack, int64_t tokens);

  int64_t rope;      // the step's table, then any local one
  int64_t qkv;       // and what an output norm reads
  int64_t attended;  // and in the end the head's input
  int64_t inner;     // and all that an expert layer's jobs pass on
  int64_t gathered;  // for matrices with an input order, or that share an input and are not stored alike
  int64_t backend;   // for the back end's own use, to the end
};

// Copies of what one block computes, for calibration. Each is float32 [tokens, its width].
struct BlockTrace {
  // The inputs of its projections.
  float* qkv = nullptr;
  float* output = nullptr;
  float* up = nullptr;
  float* down = nullptr;  // of an expert layer: its shared expert's, or null

  float* residual = nullptr;  // after the block
};

struct Step {
  // With two batches, the layers that have a window take the second. They differ only in cache, length and mask.
  static constexpr int kMaxBatches = 2;

  Type type = Type::kFloat32;  // the model's, which says how far a product's inputs may be rounded
  Embedding embedding;         // jobs_of fills in the tables and the outputs of these two
  RopeTable rope;
  Batch batches[kMaxBatches];
  int32_t batch_count = 1;
  Floats block_inputs;              // optional; [layers, tokens, width]
  std::optional<BlockTrace> trace;  // of a stack with one block, and at most kMaxProjectionTokens

  // Either every token's hidden state, [tokens, width], or the logits of the listed ones, [row_count, vocabulary].
  Floats hidden;
  const int32_t* rows = nullptr;
  int64_t row_count = 0;
  Floats logits;
  std::optional<Sampling> sampling;

  float* workspace = nullptr;

  int64_t tokens() const { return embedding.tokens; }
};

// How the outputs of an expert layer's two grouped projections are stored.
struct ExpertTypes {
  Type inner = Type::kFloat32;
  Type rows = Type::kFloat32;
};

// How attention's output and the MLP's inner values are stored. A back end may ask for the 16-bit type that the next
// product would round them to anyway. It is asked for each block, with the number of tokens of that product.
struct StepTypes {
  virtual Type input_of(const Linear& /*linear*/, int64_t /*tokens*/) const { return Type::kFloat32; }
  virtual ExpertTypes outputs_of(const Experts& /*experts*/, int64_t /*tokens*/) const { return {}; }

  StepTypes() = default;
  StepTypes(const StepTypes&) = delete;
  StepTypes& operator=(const StepTypes&) = delete;
  virtual ~StepTypes() = default;
};

using Job = std::variant<Embedding, RopeTable, Projection, Attention, Normalization, Conversion, RowGather,
                         ColumnGather, NormedResidual, SoftCap, Sampling, Routing, GroupedProjection, WeightedSum>;

// In order: the embedding, RoPE's tables if any, five jobs a block (more in slices, or with gathers or output norms),
// and what makes the outputs. In place of an MLP's two jobs, an expert layer has: the shared expert's two and its
// gate's, if it has one; the router's; a Routing; two GroupedProjections; and a WeightedSum.
std::vector<Job> jobs_of(const Stack& stack, const Step& step, const StepTypes& types = {});

// The most keys that a query of the step sees in any layer.
int64_t max_visible(const Stack& stack, const Step& step);

}  // namespace opsmith::inference
