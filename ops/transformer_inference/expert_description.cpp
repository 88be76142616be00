#include "expert_description.hpp"

#include <algorithm>
#include <vector>

#include "buffers.hpp"

namespace opsmith::inference {
namespace {

// From one expert to the next. A single expert's stride may be anything, and would spoil tests of alignment.
int64_t stride_bytes(const Tensor& tensor) {
  return tensor.size(0) == 1 ? 0 : tensor.stride(0) * size_of(tensor.type());
}

Handle* strided(const Context& context, Linear first, const Tensor& weight, int64_t scales_stride, const Tensor& bias) {
  const int32_t experts = expert_count(weight.size(0));
  ExpertStrides strides{stride_bytes(weight), scales_stride};
  if (bias) {
    require_floats(bias.has_shape({experts, first.rows}));
    require(first.rows == 1 || bias.stride(1) == 1, "the rows of bias must be contiguous");
    first.bias = {bias.data(), bias.type()};
    strides.bias = stride_bytes(bias);
  }
  return new Part(context, ExpertMatrices{Matrices::only(first), {strides}, experts});
}

bool are_alike(const Linear& a, const Linear& b) {
  return a.rows == b.rows && a.columns == b.columns && a.stored_as(b) && a.column_major == b.column_major;
}

}  // namespace

int32_t expert_count(int64_t experts) {
  require(experts >= 1 && experts <= kMaxExperts, "there must be 1 to ", kMaxExperts, " experts, but there are ",
          experts);
  return static_cast<int32_t>(experts);
}

int32_t top_k_of(int64_t top_k, int32_t experts) {
  const int32_t most = std::min(experts, kMaxTopK);
  require(top_k >= 1 && top_k <= most, "top_k must be from 1 to ", most, ", but is ", top_k);
  return static_cast<int32_t>(top_k);
}

ExpertMatrices joined(const Context& context, const List<Part<ExpertMatrices>>& parts, const char* name) {
  require(parts.size() == 1 || parts.size() == 2, name, " must hold one item, or a gate and one, but holds ",
          parts.size());
  ExpertMatrices matrices = parts[0].on(context);
  if (parts.size() == 1) return matrices;
  const ExpertMatrices& second = parts[1].on(context);
  require(second.experts == matrices.experts && are_alike(second.first.parts[0], matrices.first.parts[0]), name,
          "[1] must have the experts, shape, layout and type or format of ", name, "[0]");
  matrices.first.parts[1] = second.first.parts[0];
  matrices.first.count = 2;
  matrices.first.gated = true;
  matrices.strides[1] = second.strides[0];
  return matrices;
}

Handle* expert_matrices(const Context& context, const UnalignedTensor& weight, const UnalignedTensor& bias) {
  return strided(context, first_matrix(weight.has_shape({kAnySize, kAnySize, kAnySize})), weight, 0, bias);
}

Handle* quantized_expert_matrices(const Context& context, const char* format, const Tensor& codes, const Tensor& scales,
                                  int64_t columns, const UnalignedTensor& bias) {
  const Linear first = first_matrix(format, codes.has_shape({kAnySize, kAnySize, kAnySize}), scales, columns);
  return strided(context, first, codes, stride_bytes(scales), bias);
}

Handle* separate_expert_matrices(const Context& context, const List<Part<Linear>>& matrices, const Tensor& offsets) {
  const int32_t experts = expert_count(matrices.size());
  auto* table = elements_of<int64_t>(offsets, Type::kInt64, {experts});
  const Linear& first = matrices[0].on(context);
  std::vector<int64_t> distances;
  for (int32_t index = 0; index < experts; ++index) {
    const Linear& linear = matrices[index].on(context);
    require(!linear.coded() && !linear.bias && linear.input_order == nullptr, "matrices[", index,
            "] must be a matrix of floats, with no bias and no input order");
    require(are_alike(linear, first), "matrices[", index, "] must have the shape, layout and type of matrices[0]");
    distances.push_back(reinterpret_cast<intptr_t>(linear.weight.data) - reinterpret_cast<intptr_t>(first.weight.data));
  }
  store_offsets(context, distances, table);
  return new Part(context, ExpertMatrices{Matrices::only(first), {{.weight_offsets = table}}, experts});
}

Handle* experts_of(const Context& context, const Part<Norm>& norm, const Part<Linear>& router,
                   const List<Part<ExpertMatrices>>& up, const Part<ExpertMatrices>& down, const char* activation,
                   int64_t top_k, bool normalizes) {
  MlpLayer layer;
  layer.norm = norm.on(context);
  layer.activation = activation_named(activation);
  Experts& experts = layer.experts;
  experts.router = router.on(context);
  experts.up = joined(context, up, "up");
  experts.down = down.on(context);
  experts.top_k = top_k_of(top_k, experts.up.experts);
  experts.normalizes = normalizes;

  const int64_t width = layer.norm.width;
  const Linear& in = experts.up.first.parts[0];
  const Linear& out = experts.down.first.parts[0];
  require(experts.router.rows == experts.up.experts && experts.router.columns == width,
          "router must have a row for each of ", experts.up.experts, " experts and the norm's width, ", width,
          ", but has ", experts.router.rows, " rows and ", experts.router.columns, " columns");
  require(experts.down.experts == experts.up.experts, "down must have the ", experts.up.experts,
          " experts of up, but has ", experts.down.experts);
  require(in.columns == width, "up must have the norm's width, ", width, ", but has ", in.columns, " columns");
  require(out.rows == width, "down must have ", width, " rows, the norm's width, but has ", out.rows);
  require(in.rows == out.columns, "up must have as many rows as down has columns, ", out.columns, ", but has ",
          in.rows);
  return new Part(context, layer);
}

Handle* with_shared_expert(const Context& context, const Part<MlpLayer>& experts, const List<Part<Linear>>& up,
                           const Part<Linear>& down, const Part<Linear>& gate) {
  MlpLayer layer = experts.on(context);
  require(layer.has_experts(), "experts must be a handle from experts_of");
  require(layer.down.rows == 0, "experts already has a shared expert");
  const MlpLayer shared = mlp_layer(context, layer.norm, up, down, layer.activation);
  layer.up = shared.up;
  layer.down = shared.down;
  const Linear& weights = layer.experts.shared_gate = gate.on(context);
  require(weights.rows == 1 && weights.columns == layer.norm.width, "gate must have one row of the norm's width, ",
          layer.norm.width, ", but has ", weights.rows, " of ", weights.columns);
  return new Part(context, layer);
}

}  // namespace opsmith::inference
