// The op's functions and the checks of their arguments. docs/evoformer.md describes them.
#include <cmath>
#include <initializer_list>

#include "backend.hpp"
#include "common/layout.hpp"

namespace opsmith::evoformer {
namespace {

constexpr int64_t kSmallestHead = 2;
constexpr int64_t kLargestHead = 128;
constexpr int64_t kLongestAxis = int64_t{1} << 30;
constexpr int64_t kVectorBytes = 16;

// `axes` names the tensor's axes of batch, row, head and position; -1 is one that it lacks. The last holds elements.
Input input_of(const Tensor& tensor, const int (&axes)[4]) {
  if (!tensor) return {};
  const int64_t per_vector = kVectorBytes / size_of(tensor.type());
  bool vectorised =
      is_aligned(tensor.data(), kVectorBytes) && tensor.stride(4) == 1 && tensor.size(4) % per_vector == 0;
  int64_t strides[4] = {};
  for (int index = 0; index < 4; ++index) {
    if (axes[index] >= 0 && tensor.size(axes[index]) > 1) strides[index] = tensor.stride(axes[index]);
    vectorised = vectorised && strides[index] >= 0 && strides[index] % per_vector == 0;
  }
  vectorised = vectorised && strides[3] <= kLargestVectorisedStride;
  return {tensor.data(), strides[0], strides[1], strides[2], strides[3], tensor.stride(4), vectorised};
}

const Tensor& shaped_like(const Tensor& tensor, const Tensor& q) {
  return tensor.has_type(q.type()).has_shape({q.size(0), q.size(1), q.size(2), q.size(3), q.size(4)});
}

Input heads_of(const Tensor& tensor, const Tensor& q) { return input_of(shaped_like(tensor, q), {0, 1, 3, 2}); }

void* aligned_data(const Tensor& tensor) {
  require(is_aligned(tensor.is_contiguous().data(), kVectorBytes), tensor.name(), " must be aligned to 16 bytes");
  return tensor.data();
}

void require_bias(const Tensor& bias, const Tensor& q, const char* role, const int64_t (&sizes)[5]) {
  if (!bias) return;
  bool fits = bias.ndim() == 5;
  for (int axis = 0; fits && axis < 5; ++axis) fits = bias.size(axis) == sizes[axis];
  require(fits, bias.name(), " is the ", role, ", so it must have the shape [", sizes[0], ", ", sizes[1], ", ",
          sizes[2], ", ", sizes[3], ", ", sizes[4], "]");
  bias.has_type(q.type());
}

struct Biases {
  Tensor mask;
  Tensor pair;

  Biases(const List<Tensor>& list, const char* name) {
    require(list.size() <= 2, name, " may hold two tensors, for the mask and the pair bias, but has ", list.size());
    if (list.size() > 0) mask = list[0];
    if (list.size() > 1) pair = list[1];
  }
};

Attention attention_of(const Tensor& q, const Tensor& k, const Tensor& v, const Biases& biases) {
  require_floats(q);
  require(q.ndim() == 5, "q must have the 5 axes [B, N, L, H, D], but has ", q.ndim());
  require(q.size(4) >= kSmallestHead && q.size(4) <= kLargestHead, "the head size, the last axis of q, must be from ",
          kSmallestHead, " to ", kLargestHead, ", but is ", q.size(4));
  const auto size = [&](int axis) {
    require(q.size(axis) <= kLongestAxis, "axis ", axis, " of q may have at most ", kLongestAxis, " items");
    return static_cast<int>(q.size(axis));
  };
  const Shape shape{size(0), size(1), size(2), size(3), size(4)};
  require_bias(biases.mask, q, "mask, [B, N, 1, 1, L]", {shape.batch, shape.rows, 1, 1, shape.length});
  require_bias(biases.pair, q, "pair bias, [B, 1, H, L, L]", {shape.batch, 1, shape.heads, shape.length, shape.length});
  return {q.type(),
          shape,
          static_cast<float>(1 / std::sqrt(shape.head_size)),
          heads_of(q, q),
          heads_of(k, q),
          heads_of(v, q),
          input_of(biases.mask, {0, 1, -1, -1}),
          input_of(biases.pair, {0, -1, 2, 3}),
          nullptr,
          nullptr};
}

void add_results(Attention& job, const Tensor& q, const Tensor& out, const Tensor& statistics) {
  job.out = aligned_data(shaped_like(out, q));
  if (!statistics) return;
  statistics.has_type(Type::kFloat32).has_shape({q.size(0), q.size(1), q.size(3), q.size(2), 2});
  job.statistics = static_cast<Statistics*>(aligned_data(statistics));
}

Floats bias_gradient_of(const Tensor& gradient, const Tensor& bias) {
  if (!gradient) return {};
  require(static_cast<bool>(bias), gradient.name(), " must be None, since there is no such bias");
  if (gradient.type() != Type::kFloat32) gradient.has_type(bias.type());
  return floats_of(gradient.has_shape_of(bias));
}

void require_no_overlap(std::initializer_list<const Tensor*> written, std::initializer_list<const Tensor*> read) {
  for (const Tensor* const* output = written.begin(); output != written.end(); ++output) {
    for (const Tensor* input : read) require_apart(**output, *input);
    for (const Tensor* const* other = written.begin(); other != output; ++other) require_apart(**output, **other);
  }
}

void run_in(const Tensor& workspace, const Context& context, const Attention& job, const Gradients* gradients) {
  const int64_t needed = workspace_bytes(context, job, gradients);
  require(workspace.has_type(Type::kUint8).count() >= needed, "workspace must have ", needed, " bytes, but has ",
          workspace.count());
  run(context, job, gradients, aligned_data(workspace));
}

int64_t forward_workspace(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                          const List<Tensor>& biases) {
  const Attention job = attention_of(q, k, v, {biases, "biases"});
  return q.count() == 0 ? 0 : workspace_bytes(context, job, nullptr);
}

int64_t backward_workspace(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                           const List<Tensor>& bias_list, const List<Tensor>& d_bias_list) {
  const Biases biases(bias_list, "biases");
  const Biases d_biases(d_bias_list, "d_biases");
  const Attention job = attention_of(q, k, v, biases);
  Gradients gradients{};
  gradients.d_mask = bias_gradient_of(d_biases.mask, biases.mask);
  gradients.d_pair = bias_gradient_of(d_biases.pair, biases.pair);
  return q.count() == 0 ? 0 : workspace_bytes(context, job, &gradients);
}

void forward(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, const List<Tensor>& bias_list,
             const Tensor& out, const Tensor& statistics, const Tensor& workspace) {
  const Biases biases(bias_list, "biases");
  Attention job = attention_of(q, k, v, biases);
  add_results(job, q, out, statistics);
  require_no_overlap({&out, &statistics, &workspace}, {&q, &k, &v, &biases.mask, &biases.pair});
  if (q.count() != 0) run_in(workspace, context, job, nullptr);
}

void backward(const Context& context, const Tensor& d_out, const Tensor& q, const Tensor& k, const Tensor& v,
              const List<Tensor>& bias_list, const Tensor& out, const Tensor& statistics, const Tensor& dq,
              const Tensor& dk, const Tensor& dv, const List<Tensor>& d_bias_list, const Tensor& workspace) {
  const Biases biases(bias_list, "biases");
  const Biases d_biases(d_bias_list, "d_biases");
  Attention job = attention_of(q, k, v, biases);
  add_results(job, q, out, statistics);
  const Gradients gradients{heads_of(d_out, q),
                            aligned_data(shaped_like(dq, q)),
                            aligned_data(shaped_like(dk, q)),
                            aligned_data(shaped_like(dv, q)),
                            bias_gradient_of(d_biases.mask, biases.mask),
                            bias_gradient_of(d_biases.pair, biases.pair)};
  require_no_overlap({&dq, &dk, &dv, &d_biases.mask, &d_biases.pair, &workspace},
                     {&d_out, &q, &k, &v, &biases.mask, &biases.pair, &out, &statistics});
  if (q.count() != 0) return run_in(workspace, context, job, &gradients);
  for (const Tensor* gradient : {&d_biases.mask, &d_biases.pair}) {
    if (*gradient && gradient->count() != 0)
      clear(context, gradient->data(), gradient->count() * size_of(gradient->type()));
  }
}

}  // namespace
}  // namespace opsmith::evoformer

OPSMITH_OP(opsmith::function<opsmith::evoformer::forward_workspace>(
               "forward_workspace", "(Tensor q, Tensor k, Tensor v, Tensor?[] biases) -> int"),
           opsmith::function<opsmith::evoformer::forward>(
               "forward",
               "(Tensor q, Tensor k, Tensor v, Tensor?[] biases, Tensor! out, Tensor!? statistics, Tensor! workspace)"),
           opsmith::function<opsmith::evoformer::backward_workspace>(
               "backward_workspace", "(Tensor q, Tensor k, Tensor v, Tensor?[] biases, Tensor?[] d_biases) -> int"),
           opsmith::function<opsmith::evoformer::backward>(
               "backward",
               "(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor?[] biases, Tensor out, Tensor statistics, "
               "Tensor! dq, Tensor! dk, Tensor! dv, Tensor!?[] d_biases, Tensor! workspace)"))
