#include "steps.hpp"

#include <algorithm>
#include <bit>

#include "buffers.hpp"
#include "sampler.hpp"

namespace opsmith::inference {
namespace {

constexpr int64_t kMinPageSize = 16;

const int32_t* indices_of(const Tensor& tensor, int64_t count) {
  return tensor.has_type(Type::kInt32).has_shape({count}).is_contiguous().data<int32_t>();
}

const float* frequencies_of(const Tensor& frequencies) {
  return frequencies.has_type(Type::kFloat32).is_contiguous().data<float>();
}

void require_rope_of(const Stack& stack, int64_t frequencies) {
  const int64_t size = stack.heads().size;
  require(size % 2 == 0, "rotary positions need heads of an even size, but these have ", size);
  const int64_t pairs = stack.heads().rope_pairs();
  require(frequencies == pairs, "the last axis of frequencies must have size ", pairs, ", but has size ", frequencies);
}

KvCache cache_of(const Tensor& cache, const Stack& stack, int64_t layers, int64_t pages) {
  require_floats(cache.has_shape({layers, 2, pages, stack.heads().keys, kAnySize, stack.heads().size}));
  require(cache.stride(5) == 1 || cache.size(5) == 1 || cache.count() == 0, "the last axis of ", cache.name(),
          " must be contiguous");
  return {{cache.data(), cache.type()},
          cache.stride(0),
          cache.stride(1),
          cache.stride(2),
          cache.stride(3),
          cache.stride(4)};
}

Mask mask_of(const Tensor& mask, const Stack& stack, const Batch& batch) {
  if (!mask) return {};
  require(mask.size(-1) >= batch.max_length, "mask must cover ", batch.max_length, " positions, but covers ",
          mask.size(-1));
  if (mask.type() == Type::kFloat32) {
    mask.has_shape({batch.sequences, stack.heads().queries, batch.max_queries, kAnySize});
    return {mask.data(), mask.type(), mask.stride(0), mask.stride(1), mask.stride(2), mask.stride(3)};
  }
  require(mask.type() == Type::kBool || mask.type() == Type::kInt64, "mask must be bool, int64 or float32, but is ",
          name_of(mask.type()));
  mask.has_shape({batch.sequences, kAnySize});
  return {mask.data(), mask.type(), mask.stride(0), 0, 0, mask.stride(1)};
}

void require_step_size(int64_t tokens) {
  require(tokens >= 0 && tokens <= kMaxStepTokens, "a step takes at most ", kMaxStepTokens, " tokens, but got ",
          tokens);
}

int64_t run_step(const Context& context, const StackHandle& handle, Step& job, const Tensor& workspace) {
  job.workspace = workspace_of(workspace, forward_workspace_size(context, handle, job.tokens(), job.row_count));
  return static_cast<int64_t>(handle.stepper().run(context, handle.on(context), job));
}

// A dense step, as its arguments are read.
class DenseStep {
 public:
  DenseStep(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& out,
            const Tensor& block_inputs)
      : context_(context), handle_(handle), stack_(handle.on(context)), x_(x) {
    out.has_shape_of(x.has_shape({kAnySize, kAnySize, stack_.width()}));
    if (block_inputs) block_inputs.has_shape({stack_.layers(), x.size(0), x.size(1), stack_.width()});
    require_step_size(x.size(0) * x.size(1));
    job_.type = x.type();
    job_.embedding.given = floats_of(x);
    job_.embedding.tokens = x.size(0) * x.size(1);
    job_.hidden = floats_of(out);
    job_.block_inputs = floats_of(block_inputs);
    job_.batch_count = 0;
  }

  void set_rope(const Tensor& positions, const Tensor& frequencies, double amplitude) {
    require_rope_of(stack_, frequencies.has_shape({kAnySize}).count());
    job_.rope.positions =
        positions.has_type(Type::kInt64).has_shape({x_.size(0), x_.size(1)}).is_contiguous().data<int64_t>();
    job_.rope.frequencies = frequencies_of(frequencies);
    job_.rope.amplitude = static_cast<float>(amplitude);
  }

  void add_cache(const Tensor& cache, int64_t layers, int64_t past, const Tensor& mask) {
    Batch& batch = job_.batches[job_.batch_count++];
    batch.cache = cache_of(cache, stack_, layers, x_.size(0));
    require(past >= 0 && past <= std::min(cache.size(4), kLargestAxis) - x_.size(1), "the cache has room for ",
            cache.size(4), " positions, not for ", x_.size(1), " more after ", past);
    if (job_.tokens() == 0) return;
    batch.sequences = static_cast<int32_t>(x_.size(0));
    batch.decodes = x_.size(1) == 1 ? batch.sequences : 0;
    batch.max_queries = static_cast<int32_t>(x_.size(1));
    batch.max_length = static_cast<int32_t>(past + x_.size(1));
    batch.mask = mask_of(mask, stack_, batch);
  }

  // The cache stands for the model's type, since x is the float32 residual stream.
  void set_trace(const List<Tensor>& inputs, Type type) {
    require(stack_.layers() == 1, "stack must have one block, but has ", stack_.layers());
    require(inputs.size() == 4, "inputs must hold four tensors, but holds ", inputs.size());
    require(job_.tokens() <= kMaxProjectionTokens, "x must have at most ", kMaxProjectionTokens, " tokens");
    const auto input = [&](int64_t index, int64_t width) -> float* {
      if (width == 0) return nullptr;
      return inputs[index].has_type(Type::kFloat32).has_shape({job_.tokens(), width}).is_contiguous().data<float>();
    };
    job_.type = type;
    job_.hidden = {};
    job_.trace = {input(0, stack_.width()), input(1, stack_.heads().width()), input(2, stack_.width()),
                  input(3, stack_.blocks.front().mlp.down.columns), x_.has_type(Type::kFloat32).data<float>()};
  }

  int64_t run(const Tensor& workspace) {
    return job_.tokens() == 0 ? static_cast<int64_t>(StepPath::kCpu) : run_step(context_, handle_, job_, workspace);
  }

 private:
  const Context& context_;
  const StackHandle& handle_;
  const Stack& stack_;
  const Tensor& x_;
  Step job_;
};

}  // namespace

Handle* make_batch(const Context& context, const Tensor& query_starts, const Tensor& lengths, const Tensor& page_table,
                   int64_t decodes, int64_t max_queries, int64_t max_length) {
  const int64_t sequences = axis_of(lengths, 0);
  require_step_size(sequences);
  require(decodes >= 0 && decodes <= sequences, "decodes must be from 0 to ", sequences, ", but is ", decodes);
  require(max_queries >= 1 && max_queries <= std::min(max_length, kMaxStepTokens) && max_length <= kLargestAxis,
          "max_queries must be from 1 to max_length, and that at most ", kLargestAxis, ", but they are ", max_queries,
          " and ", max_length);
  page_table.has_type(Type::kInt32).has_shape({sequences, kAnySize});
  require(axis_of(page_table, 1) == 1 || page_table.stride(1) == 1, "the rows of page_table must be contiguous");
  const Batch batch{indices_of(query_starts, sequences + 1),
                    indices_of(lengths, sequences),
                    page_table.data<int32_t>(),
                    page_table.stride(0),
                    static_cast<int32_t>(sequences),
                    static_cast<int32_t>(decodes),
                    static_cast<int32_t>(max_queries),
                    static_cast<int32_t>(max_length),
                    {},
                    {}};
  return new Part(context, RaggedBatch{batch, page_table.size(1)});
}

Handle* make_inputs(const Context& context, const Tensor& tokens, const Tensor& previous, const Tensor& embeddings,
                    const Tensor& positions, const Tensor& frequencies, double amplitude) {
  Inputs inputs;
  Embedding& embedding = inputs.embedding;
  embedding.tokens = axis_of(tokens, 0);
  require_step_size(embedding.tokens);
  embedding.ids = indices_of(tokens, embedding.tokens);
  const bool has_two_kinds = positions.ndim() == 2;
  const int64_t* rope_positions = has_two_kinds ? elements_of<int64_t>(positions, Type::kInt64, {2, embedding.tokens})
                                                : elements_of<int64_t>(positions, Type::kInt64, {embedding.tokens});
  embedding.positions = rope_positions + (has_two_kinds ? embedding.tokens : 0);
  if (previous) {
    inputs.previous_tokens = previous.count();
    embedding.previous = indices_of(previous, previous.count());
  }
  if (embeddings) {
    embedding.given = floats_of(embeddings.has_shape({embedding.tokens, kAnySize}));
    inputs.given_width = embeddings.size(1);
  }
  if (frequencies) {
    inputs.frequency_count = axis_of(frequencies, -1);
    if (frequencies.ndim() != 1) frequencies.has_shape({embedding.tokens, kAnySize});
    inputs.rope = {rope_positions, frequencies_of(frequencies), frequencies.ndim() == 1 ? 0 : inputs.frequency_count,
                   static_cast<float>(amplitude)};
  }
  return new Part(context, inputs);
}

int64_t forward_workspace_size(const Context& context, const StackHandle& model, int64_t tokens, int64_t rows) {
  require_step_size(tokens);
  require(rows >= 0 && rows <= tokens, "a step of ", tokens, " tokens cannot have ", rows, " rows of logits");
  const Stack& stack = model.on(context);
  return WorkspaceLayout(stack, tokens).backend + backend_workspace(stack, tokens, rows);
}

int64_t forward(const Context& context, const StackHandle& model, const Part<Inputs>& inputs,
                const Part<RaggedBatch>& batch, const Tensor& cache, const Tensor& rows, const Tensor& logits,
                const List<Part<Sampling>>& sampling, const Tensor& workspace) {
  return forward_with_states(context, model, inputs, batch, cache, rows, logits, sampling, workspace, {}, {});
}

int64_t forward_with_states(const Context& context, const StackHandle& model, const Part<Inputs>& inputs,
                            const Part<RaggedBatch>& batch, const Tensor& cache, const Tensor& rows,
                            const Tensor& logits, const List<Part<Sampling>>& sampling, const Tensor& workspace,
                            const Tensor& hidden, const Tensor& block_inputs) {
  const Stack& stack = model.on(context);
  const Inputs& given = inputs.on(context);
  const RaggedBatch& ragged = batch.on(context);
  require(stack.head.rows > 0, "model must be a handle from language_model");
  require(!given.embedding.given || given.given_width == stack.width(), "embeddings must have the model's width, ",
          stack.width(), ", but have ", given.given_width);
  if (given.rope.frequencies != nullptr) require_rope_of(stack, given.frequency_count);
  require(sampling.size() <= 1, "sampling must hold no handle or one, but holds ", sampling.size());

  Step job;
  job.type = cache.type();
  job.embedding = given.embedding;
  job.rope = given.rope;
  Batch& own = job.batches[0] = ragged.batch;
  own.cache = cache_of(cache, stack, stack.layers(), kAnySize);
  const int64_t page_size = axis_of(cache, 4);
  require(page_size >= kMinPageSize && std::has_single_bit(static_cast<uint64_t>(page_size)),
          "a page must hold a power of two of positions, from ", kMinPageSize, ", but holds ", page_size);
  own.cache.page_shift = std::countr_zero(static_cast<uint64_t>(page_size));
  require(ragged.table_width * page_size >= own.max_length, "page_table covers ", ragged.table_width * page_size,
          " positions, but max_length is ", own.max_length);
  require(job.tokens() >= own.sequences &&
              job.tokens() <= own.decodes + int64_t{own.sequences - own.decodes} * own.max_queries,
          "the batch's sequences cannot hold ", job.tokens(), " tokens");

  if (hidden) job.hidden = floats_of(hidden.has_shape({job.tokens(), stack.width()}));
  if (block_inputs) job.block_inputs = floats_of(block_inputs.has_shape({stack.layers(), job.tokens(), stack.width()}));
  job.row_count = rows.count();
  job.rows = indices_of(rows, job.row_count);
  job.logits = floats_of(logits.has_shape({job.row_count, stack.head.rows}));
  if (sampling.size() == 1) job.sampling = sampling_for(sampling[0], context, logits);
  check_indices(stack, job, axis_of(cache, 2), given.previous_tokens);
  return run_step(context, model, job, workspace);
}

int64_t workspace_size(const Context& context, const StackHandle& handle, int64_t tokens) {
  return forward_workspace_size(context, handle, tokens, 0);
}

int64_t step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& cache, int64_t past,
             const Tensor& mask, const Tensor& workspace, const Tensor& out, const Tensor& block_inputs) {
  DenseStep dense(context, handle, x, out, block_inputs);
  dense.add_cache(cache, handle.on(context).layers(), past, mask);
  return dense.run(workspace);
}

int64_t rotary_step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                    const Tensor& frequencies, double amplitude, const Tensor& cache, int64_t past, const Tensor& mask,
                    const Tensor& workspace, const Tensor& out, const Tensor& block_inputs) {
  DenseStep dense(context, handle, x, out, block_inputs);
  dense.set_rope(positions, frequencies, amplitude);
  dense.add_cache(cache, handle.on(context).layers(), past, mask);
  return dense.run(workspace);
}

int64_t hybrid_step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                    const Tensor& frequencies, double amplitude, const List<Tensor>& caches, const List<int64_t>& pasts,
                    const List<Tensor>& masks, const Tensor& workspace, const Tensor& out, const Tensor& block_inputs) {
  require(caches.size() == 2 && pasts.size() == 2 && masks.size() == 2,
          "caches, pasts and masks must each hold two items");
  const Stack& stack = handle.on(context);
  const int64_t sliding =
      std::ranges::count_if(stack.blocks, [](const Block& block) { return block.attention.scoring.window > 0; });
  require(sliding > 0 && sliding < stack.layers(), "the stack must have layers with a window and layers without");
  require(caches[0].type() == caches[1].type(), "the caches must have one type");
  DenseStep dense(context, handle, x, out, block_inputs);
  dense.set_rope(positions, frequencies, amplitude);
  dense.add_cache(caches[0], stack.layers() - sliding, pasts[0], masks[0]);
  dense.add_cache(caches[1], sliding, pasts[1], masks[1]);
  return dense.run(workspace);
}

void trace_block(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                 const Tensor& frequencies, double amplitude, const Tensor& cache, const Tensor& workspace,
                 const List<Tensor>& inputs) {
  DenseStep dense(context, handle, x, x, {});
  dense.set_trace(inputs, cache.type());
  if (frequencies) dense.set_rope(positions, frequencies, amplitude);
  dense.add_cache(cache, 1, 0, {});
  dense.run(workspace);
}

}  // namespace opsmith::inference
