// The op's functions, for both back ends: each checks its arguments and hands a job on.
#include "opsmith/op.hpp"

#include <cstring>
#include <limits>
#include <utility>

#include "backend.hpp"

namespace opsmith::inference {
namespace {

// Kernels count within an axis in 32 bits, and form offsets in 64.
constexpr int64_t kLargestAxis = int64_t{1} << 30;
constexpr int64_t kMostStepTokens = 65535;

// A description that points into tensors, and so belongs to their device.
template <class Value>
class Part : public Handle {
 public:
  Part(const Context& context, Value value) : value_(std::move(value)), device_(context.device().index) {}

  const Value& on(const Context& context) const {
    require(device_ == context.device().index, "a handle was made on device ", device_,
            ", but the call runs on device ", context.device().index);
    return value_;
  }

 private:
  Value value_;
  int32_t device_;
};

class StackHandle : public Part<Stack> {
 public:
  using Part::Part;
  Stepper& stepper() const { return *stepper_; }

 private:
  std::unique_ptr<Stepper> stepper_ = make_stepper();
};

int64_t axis_of(const Tensor& tensor, int axis) {
  require(tensor.size(axis) >= 1 && tensor.size(axis) <= kLargestAxis, "axis ", axis, " of ", tensor.name(),
          " must have a size from 1 to ", kLargestAxis, ", but has size ", tensor.size(axis));
  return tensor.size(axis);
}

void require_apart(const Tensor& written, const Tensor& read) {
  const auto begin = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()); };
  const auto end = [&](const Tensor& tensor) {
    return begin(tensor) + static_cast<uintptr_t>(tensor.count() * size_of(tensor.type()));
  };
  require(end(written) <= begin(read) || end(read) <= begin(written), written.name(), " must not overlap ",
          read.name());
}

Linear linear_of(const Tensor& weight, const Tensor& bias, int64_t rows, int64_t columns) {
  weight.has_shape({rows, columns});
  if (bias) bias.has_shape({weight.size(0)});
  return {floats_of(weight), floats_of(bias), axis_of(weight, 0), axis_of(weight, 1)};
}

Activation activation_named(const char* name) {
  constexpr std::pair<const char*, Activation> kNames[] = {
      {"identity", Activation::kIdentity},    {"gelu_tanh", Activation::kGeluTanh}, {"gelu", Activation::kGelu},
      {"quick_gelu", Activation::kQuickGelu}, {"relu", Activation::kRelu},          {"silu", Activation::kSilu}};
  for (const auto& [known, activation] : kNames) {
    if (std::strcmp(name, known) == 0) return activation;
  }
  reject("activation must be identity, gelu_tanh, gelu, quick_gelu, relu or silu");
}

Mask mask_of(const Tensor& mask, const Stack& stack, const Step& step) {
  if (!mask) return {};
  const int64_t keys = step.history.past + step.queries;
  require(mask.size(-1) >= keys, "mask must cover ", keys, " positions, but covers ", mask.size(-1));
  if (mask.type() == Type::kFloat32) {
    mask.has_shape({step.sequences, stack.heads(), step.queries, kAnySize});
    return {mask.data(), mask.type(), mask.stride(0), mask.stride(1), mask.stride(2), mask.stride(3)};
  }
  require(mask.type() == Type::kBool || mask.type() == Type::kInt64, "mask must be bool, int64 or float32, but is ",
          name_of(mask.type()));
  mask.has_shape({step.sequences, kAnySize});
  return {mask.data(), mask.type(), mask.stride(0), 0, 0, mask.stride(1)};
}

Handle* layer_norm(const Context& context, const Tensor& weight, const Tensor& bias, double epsilon) {
  bias.has_shape_of(weight.has_shape({kAnySize}));
  require(epsilon >= 0, "epsilon must not be negative, but is ", epsilon);
  return new Part(context, Norm{floats_of(weight), floats_of(bias), axis_of(weight, 0), static_cast<float>(epsilon)});
}

Handle* attention_layer(const Context& context, const Part<Norm>& norm, const Tensor& qkv_weight,
                        const Tensor& qkv_bias, const Tensor& output_weight, const Tensor& output_bias, int64_t heads,
                        double scale) {
  const Norm& input = norm.on(context);
  const Linear output = linear_of(output_weight, output_bias, input.width, kAnySize);
  require(heads >= 1 && heads <= kMostStepTokens && output.columns % heads == 0, "cannot split ", output.columns,
          " values into ", heads, " heads");
  return new Part(context, AttentionLayer{input, linear_of(qkv_weight, qkv_bias, 3 * output.columns, input.width),
                                          output, heads, output.columns / heads, static_cast<float>(scale)});
}

Handle* mlp_layer(const Context& context, const Part<Norm>& norm, const Tensor& up_weight, const Tensor& up_bias,
                  const Tensor& down_weight, const Tensor& down_bias, const char* activation) {
  const Norm& input = norm.on(context);
  const Linear up = linear_of(up_weight, up_bias, kAnySize, input.width);
  return new Part(context, MlpLayer{input, up, linear_of(down_weight, down_bias, input.width, up.rows),
                                    activation_named(activation)});
}

Handle* make_stack(const Context& context, const List<Part<AttentionLayer>>& attentions,
                   const List<Part<MlpLayer>>& mlps, const Part<Norm>& final_norm) {
  require(attentions.size() >= 1 && attentions.size() == mlps.size(),
          "a stack needs one or more attention layers and as many MLP layers, but got ", attentions.size(), " and ",
          mlps.size());
  Stack stack{{}, final_norm.on(context)};
  for (int64_t layer = 0; layer < attentions.size(); ++layer) {
    const auto& [attention, mlp] =
        stack.blocks.emplace_back(Block{attentions[layer].on(context), mlps[layer].on(context)});
    require(attention.norm.width == stack.width() && mlp.norm.width == stack.width(), "block ", layer,
            " must have the final norm's width, ", stack.width());
    require(attention.heads == stack.heads() && attention.head_size == stack.head_size(), "block ", layer,
            " must have the heads of block 0");
  }
  return new StackHandle(context, std::move(stack));
}

int64_t workspace_size(const Context& context, const StackHandle& handle, int64_t tokens) {
  require(tokens >= 0 && tokens <= kMostStepTokens, "a step takes at most ", kMostStepTokens, " tokens, but got ",
          tokens);
  const Stack& stack = handle.on(context);
  return WorkspaceLayout(stack, tokens).backend + backend_workspace(stack, tokens);
}

void step(const Context& context, const StackHandle& handle, const Tensor& x, const Tensor& cache, int64_t past,
          const Tensor& mask, const Tensor& workspace, const Tensor& out, const Tensor& block_inputs) {
  const Stack& stack = handle.on(context);
  out.has_shape_of(x.has_shape({kAnySize, kAnySize, stack.width()}));
  cache.has_shape({stack.layers(), 2, x.size(0), stack.heads(), kAnySize, stack.head_size()});
  if (block_inputs) block_inputs.has_shape({stack.layers(), x.size(0), x.size(1), stack.width()});
  require(past >= 0 && past <= cache.size(4) - x.size(1), "the cache has room for ", cache.size(4),
          " positions, not for ", x.size(1), " more after ", past);
  if (x.count() == 0) return;

  Step job{floats_of(x),
           floats_of(out),
           floats_of(block_inputs),
           x.size(0),
           x.size(1),
           {floats_of(cache), axis_of(cache, 4), past, {}},
           workspace.has_type(Type::kFloat32).is_contiguous().data<float>()};
  job.history.mask = mask_of(mask, stack, job);
  const int64_t needed = workspace_size(context, handle, job.tokens());
  require(workspace.count() >= needed, "workspace must hold ", needed, " floats, but holds ", workspace.count());
  require(floats_of(workspace).aligned_to(4), "workspace must be aligned to 16 bytes");
  handle.stepper().run(context, stack, job);
}

void linear(const Context& context, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& out) {
  Product job;
  job.linear = linear_of(weight, bias, out.size(-1), x.size(-1));
  job.x = x.has_type(Type::kFloat32).is_contiguous().data<float>();
  job.out = floats_of(out);
  job.tokens = x.count() / job.linear.columns;
  require(out.count() == job.tokens * job.linear.rows, "out must have as many rows as x");
  require(job.tokens <= kLargestAxis, "x has too many rows");
  if (job.tokens == 0) return;
  require_apart(out, x);
  require_apart(out, weight);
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

void narrow(const Context& context, const Tensor& wide, const Tensor& copy, const Tensor& inexact) {
  const Narrowing job{wide.has_type(Type::kFloat32).is_contiguous().data<float>(), floats_of(copy.has_shape_of(wide)),
                      wide.count(), inexact.has_type(Type::kInt32).has_shape({}).data<int32_t>()};
  require(job.to.type != Type::kFloat32, "copy must be float16 or bfloat16");
  if (job.count > 0) run(context, job);
}

bool positive_and_finite(double value) {
  return value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
}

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
  job.top_p = static_cast<float>(top_p);
  job.temperature = static_cast<float>(temperature);
  job.repetition_penalty = static_cast<float>(repetition_penalty);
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
    function<op::attention_layer>("attention_layer",
                                  "(Handle norm, Tensor qkv_weight, Tensor? qkv_bias, Tensor output_weight, "
                                  "Tensor? output_bias, int heads, float scale) -> Handle"),
    function<op::mlp_layer>("mlp_layer",
                            "(Handle norm, Tensor up_weight, Tensor? up_bias, Tensor down_weight, Tensor? down_bias, "
                            "str activation) -> Handle"),
    function<op::make_stack>("stack", "(Handle[] attentions, Handle[] mlps, Handle final_norm) -> Handle"),
    function<op::workspace_size>("workspace_size", "(Handle stack, int tokens) -> int"),
    function<op::step>("step",
                       "(Handle stack, Tensor x, Tensor! cache, int past, Tensor? mask, Tensor! workspace, "
                       "Tensor! out, Tensor!? block_inputs)"),
    function<op::linear>("linear", "(Tensor x, Tensor weight, Tensor? bias, Tensor! out)"),
    function<op::add_norm>("add_norm", "(Handle norm, Tensor! residual, Tensor? delta, Tensor! out)"),
    function<op::narrow>("narrow", "(Tensor wide, Tensor! copy, Tensor! inexact)"),
    function<op::make_sampler>("sampler",
                               "(Tensor! seen, Tensor! scratch, Tensor! status, Tensor stop_tokens, int pad_token, "
                               "float temperature, int top_k, float top_p, float repetition_penalty) -> Handle"),
    function<op::sample>("sample", "(Handle sampler, Tensor logits, Tensor? noise, bool forbid_stop, Tensor! tokens)"))
