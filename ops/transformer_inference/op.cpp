// The op's table, and the functions that run a model on either back end: each checks its arguments and hands a job on.
#include "opsmith/op.hpp"

#include <limits>

#include "backend.hpp"
#include "description.hpp"

namespace opsmith::inference {
namespace {

bool are_apart(const Tensor& tensor, const void* memory, int64_t bytes) {
  const auto own = reinterpret_cast<uintptr_t>(tensor.data());
  const auto other = reinterpret_cast<uintptr_t>(memory);
  return own + static_cast<uintptr_t>(tensor.count() * size_of(tensor.type())) <= other ||
         other + static_cast<uintptr_t>(bytes) <= own;
}

void require_apart(const Tensor& written, const Tensor& read) {
  require(are_apart(written, read.data(), read.count() * size_of(read.type())), written.name(), " must not overlap ",
          read.name());
}

Mask mask_of(const Tensor& mask, const Stack& stack, const Step& step) {
  if (!mask) return {};
  const int64_t keys = step.history.past + step.queries;
  require(mask.size(-1) >= keys, "mask must cover ", keys, " positions, but covers ", mask.size(-1));
  if (mask.type() == Type::kFloat32) {
    mask.has_shape({step.sequences, stack.heads().queries, step.queries, kAnySize});
    return {mask.data(), mask.type(), mask.stride(0), mask.stride(1), mask.stride(2), mask.stride(3)};
  }
  require(mask.type() == Type::kBool || mask.type() == Type::kInt64, "mask must be bool, int64 or float32, but is ",
          name_of(mask.type()));
  mask.has_shape({step.sequences, kAnySize});
  return {mask.data(), mask.type(), mask.stride(0), 0, 0, mask.stride(1)};
}

int64_t workspace_size(const Context& context, const StackHandle& handle, int64_t tokens) {
  require(tokens >= 0 && tokens <= kMaxStepTokens, "a step takes at most ", kMaxStepTokens, " tokens, but got ",
          tokens);
  const Stack& stack = handle.on(context);
  return WorkspaceLayout(stack, tokens).backend + backend_workspace(stack, tokens);
}

int64_t run_step(const Context& context, const StackHandle& handle, const Tensor& x, const Rotary& rotary,
                 const Tensor& cache, int64_t past, const Tensor& mask, const Tensor& workspace, const Tensor& out,
                 const Tensor& block_inputs) {
  const Stack& stack = handle.on(context);
  out.has_shape_of(x.has_shape({kAnySize, kAnySize, stack.width()}));
  cache.has_shape({stack.layers(), 2, x.size(0), stack.heads().keys, kAnySize, stack.heads().size});
  if (block_inputs) block_inputs.has_shape({stack.layers(), x.size(0), x.size(1), stack.width()});
  require(past >= 0 && past <= cache.size(4) - x.size(1), "the cache has room for ", cache.size(4),
          " positions, not for ", x.size(1), " more after ", past);
  if (x.count() == 0) return static_cast<int64_t>(StepPath::kCpu);

  Step job{floats_of(x),
           floats_of(out),
           floats_of(block_inputs),
           x.size(0),
           x.size(1),
           {floats_of(cache), axis_of(cache, 4), past, {}},
           rotary,
           workspace.has_type(Type::kFloat32).is_contiguous().data<float>()};
  job.history.mask = mask_of(mask, stack, job);
  const int64_t needed = workspace_size(context, handle, job.tokens());
  require(workspace.count() >= needed, "workspace must hold ", needed, " floats, but holds ", workspace.count());
  require(floats_of(workspace).aligned_to(4), "workspace must be aligned to 16 bytes");
  return static_cast<int64_t>(handle.stepper().run(context, stack, job));
}

int64_t step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& cache, int64_t past,
             const Tensor& mask, const Tensor& workspace, const Tensor& out, const Tensor& block_inputs) {
  return run_step(context, handle, x, {}, cache, past, mask, workspace, out, block_inputs);
}

int64_t rotary_step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& positions,
                    const Tensor& frequencies, double amplitude, const Tensor& cache, int64_t past, const Tensor& mask,
                    const Tensor& workspace, const Tensor& out, const Tensor& block_inputs) {
  const int64_t size = handle.on(context).heads().size;
  require(size % 2 == 0, "rotary positions need heads of an even size, but these have ", size);
  const Rotary rotary{
      positions.has_type(Type::kInt64).has_shape({x.size(0), x.size(1)}).is_contiguous().data<int64_t>(),
      frequencies.has_type(Type::kFloat32).has_shape({size / 2}).is_contiguous().data<float>(),
      static_cast<float>(amplitude)};
  return run_step(context, handle, x, rotary, cache, past, mask, workspace, out, block_inputs);
}

void multiply(const Context& context, const Tensor& x, const Part<Linear>& matrix, const Tensor& out) {
  const Linear& linear = matrix.on(context);
  require(x.size(-1) == linear.columns && out.size(-1) == linear.rows, "the matrix takes rows of ", linear.columns,
          " to rows of ", linear.rows, ", but x and out have rows of ", x.size(-1), " and ", out.size(-1));
  Projection job;
  job.may_round_inputs = is_as_precise(linear, out.type());
  job.matrices = Matrices::only(linear);
  job.x = x.has_type(Type::kFloat32).is_contiguous().data<float>();
  job.out = floats_of(out);
  job.tokens = x.count() / linear.columns;
  require(out.count() == job.tokens * linear.rows, "out must have as many rows as x");
  require(job.tokens <= kLargestAxis, "x has too many rows");
  if (job.tokens == 0) return;
  require_apart(out, x);
  require(are_apart(out, linear.weight.data, linear.rows * linear.row_bytes()), "out must not overlap weight");
  run(context, job);
}

void add_norm(const Context& context, const Part<Norm>& norm, const Tensor& residual, const Tensor& delta,
              const Tensor& out) {
  const Norm& weights = norm.on(context);
  require(residual.size(-1) == weights.width, "residual must have the norm's width, ", weights.width);
  if (delta) delta.has_shape_of(residual);
  const Normalization job{weights, residual.has_type(Type::kFloat32).is_contiguous().data<float>(), floats_of(delta),
                          residual.count() / weights.width, floats_of(out.has_shape_of(residual))};
  require(job.tokens <= kLargestAxis, "residual has too many rows");
  if (job.tokens == 0) return;
  require_apart(out, residual);
  run(context, job);
}

bool positive_and_finite(double value) {
  return value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
}

constexpr const char* kSamplerSignature =
    "(Tensor! seen, Tensor! scratch, Tensor! status, Tensor stop_tokens, int pad_token, float temperature, int top_k, "
    "float top_p, float repetition_penalty) -> Handle";

template <bool StableSort>
Handle* make_sampler(const Context& context, const Tensor& seen, const Tensor& scratch, const Tensor& status,
                     const Tensor& stop_tokens, int64_t pad_token, double temperature, int64_t top_k, double top_p,
                     double repetition_penalty) {
  require(positive_and_finite(temperature), "temperature must be positive and finite, but is ", temperature);
  require(positive_and_finite(repetition_penalty), "repetition_penalty must be positive and finite, but is ",
          repetition_penalty);
  require(top_k >= 0, "top_k must not be negative, but is ", top_k);
  require(top_p >= 0 && top_p <= 1, "top_p must be from 0 to 1, but is ", top_p);
  Sampling job;
  job.scratch = scratch.has_type(Type::kFloat32).has_shape({kAnySize, 2, kAnySize}).is_contiguous().data<float>();
  job.sequences = axis_of(scratch, 0);
  job.vocabulary = axis_of(scratch, 2);
  job.seen = seen.has_type(Type::kBool).has_shape({job.sequences, job.vocabulary}).is_contiguous().data<uint8_t>();
  job.status = status.has_type(Type::kInt64).has_shape({job.sequences}).is_contiguous().data<int64_t>();
  job.stop_tokens = stop_tokens.has_type(Type::kInt64).has_shape({kAnySize}).is_contiguous().data<int64_t>();
  job.stop_count = stop_tokens.count();
  job.pad_token = pad_token;
  job.top_k = top_k == 0 || top_k > job.vocabulary ? job.vocabulary : top_k;
  job.tail_mass = static_cast<float>(1 - top_p);
  job.stable_sort = StableSort;
  job.temperature = Divisor::of(temperature);
  job.repetition_penalty = Divisor::of(repetition_penalty);
  return new Part(context, job);
}

void sample(const Context& context, const Part<Sampling>& sampler, const Tensor& logits, const Tensor& noise,
            bool forbid_stop, const Tensor& tokens) {
  Sampling job = sampler.on(context);
  job.logits = floats_of(logits.has_shape({job.sequences, job.vocabulary}));
  if (noise) job.noise = noise.has_type(Type::kFloat32).has_shape_of(logits).is_contiguous().data<float>();
  job.tokens = tokens.has_type(Type::kInt64).has_shape({job.sequences}).is_contiguous().data<int64_t>();
  job.forbid_stop = forbid_stop;
  run(context, job);
}

}  // namespace
}  // namespace opsmith::inference

namespace op = opsmith::inference;
using opsmith::function;

OPSMITH_OP(
    function<op::layer_norm>("layer_norm", "(Tensor weight, Tensor bias, float epsilon) -> Handle"),
    function<op::rms_norm>("rms_norm", "(Tensor weight, float epsilon) -> Handle"),
    function<op::matrix>("matrix", "(Tensor weight, Tensor? bias) -> Handle"),
    function<op::quantized_matrix>("quantized_matrix",
                                   "(str format, Tensor codes, Tensor scales, int columns, Tensor? bias) -> Handle"),
    function<op::attention_of>("attention_of",
                               "(Handle norm, Handle[] qkv, Handle output, Handle[] head_norms, int heads, "
                               "int key_heads, float scale, int window) -> Handle"),
    function<op::mlp_of>("mlp_of", "(Handle norm, Handle[] up, Handle down, str activation) -> Handle"),
    function<op::make_stack>("stack", "(Handle[] attentions, Handle[] mlps, Handle final_norm) -> Handle"),
    function<op::workspace_size>("workspace_size", "(Handle stack, int tokens) -> int"),
    function<op::step>("step",
                       "(Handle stack, Tensor x, Tensor! cache, int past, Tensor? mask, Tensor! workspace, "
                       "Tensor! out, Tensor!? block_inputs) -> int"),
    function<op::rotary_step>("rotary_step",
                              "(Handle stack, Tensor x, Tensor positions, Tensor frequencies, float amplitude, "
                              "Tensor! cache, int past, Tensor? mask, Tensor! workspace, Tensor! out, "
                              "Tensor!? block_inputs) -> int"),
    function<op::multiply>("multiply", "(Tensor x, Handle matrix, Tensor! out)"),
    function<op::add_norm>("add_norm", "(Handle norm, Tensor! residual, Tensor? delta, Tensor! out)"),
    function<op::make_sampler<false>>("sampler", op::kSamplerSignature),
    function<op::make_sampler<true>>("stable_sampler", op::kSamplerSignature),
    function<op::sample>("sample", "(Handle sampler, Tensor logits, Tensor? noise, bool forbid_stop, Tensor! tokens)"))
