#include "description.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace opsmith::inference {
namespace {

struct Format {
  const char* name;
  Coding coding;
  bool has_zero_points = false;
};

Format format_named(const char* name) {
  constexpr Format kFormats[] = {{"int8", Coding::kInt8},    {"int8_zero_point", Coding::kInt8, true},
                                 {"int4", Coding::kInt4},    {"int4_zero_point", Coding::kInt4, true},
                                 {"fp8_e4m3", Coding::kFp8}, {"fp6_e3m2", Coding::kFp6}};
  for (const Format& format : kFormats) {
    if (std::strcmp(name, format.name) == 0) return format;
  }
  reject("format must be int8, int4, int8_zero_point, int4_zero_point, fp8_e4m3 or fp6_e3m2");
}

// Of its last two axes.
bool is_row_major(const Tensor& tensor) {
  return (tensor.size(-1) == 1 || tensor.stride(-1) == 1) &&
         (tensor.size(-2) == 1 || tensor.stride(-2) == tensor.size(-1));
}

Handle* with_bias(const Context& context, Linear linear, const Tensor& bias) {
  if (bias) linear.bias = floats_of(bias.has_shape({linear.rows}));
  return new Part(context, linear);
}

Handle* norm_of(const Context& context, const Tensor& weight, const Tensor& bias, double epsilon, float offset = 0) {
  require(epsilon >= 0, "epsilon must not be negative, but is ", epsilon);
  return new Part(context,
                  Norm{floats_of(weight), floats_of(bias), axis_of(weight, 0), static_cast<float>(epsilon), offset});
}

// The list has one to three items.
Matrices matrices_of(const Context& context, const List<Part<Linear>>& parts, const char* name, const Norm& input) {
  Matrices matrices;
  matrices.count = static_cast<int32_t>(parts.size());
  for (int32_t index = 0; index < matrices.count; ++index) {
    const Linear& part = matrices.parts[index] = parts[index].on(context);
    require(part.columns == input.width, name, "[", index, "] must have the norm's width, ", input.width, ", but has ",
            part.columns, " columns");
  }
  return matrices;
}

Linear into_stream(const Linear& linear, const char* name, const Norm& input) {
  require(linear.rows == input.width, name, " must have ", input.width, " rows, the norm's width, but has ",
          linear.rows);
  return linear;
}

Heads heads_of(const Linear& output, int64_t heads, int64_t key_heads) {
  require(heads >= 1 && heads <= kMaxHeads && output.columns % heads == 0, "cannot split ", output.columns,
          " values into ", heads, " heads");
  require(key_heads >= 1 && heads % key_heads == 0, "cannot share ", key_heads, " key heads among ", heads, " heads");
  return {heads, key_heads, output.columns / heads};
}

Norm head_norm(const Norm& norm, const Heads& heads) {
  require(!norm.centres() && norm.width == heads.size, "head_norms must be RMS norms of a head's size, ", heads.size);
  return norm;
}

template <class Layer>
Handle* with_output_norm(const Context& context, Layer layer, const Norm& norm) {
  require(!layer.output_norm.weight, "the layer already has an output norm");
  require(!norm.centres() && norm.width == layer.norm.width, "output_norm must be an RMS norm of the layer's width, ",
          layer.norm.width);
  layer.output_norm = norm;
  return new Part(context, layer);
}

float finite(double value, const char* name) {
  require(std::abs(value) <= FLT_MAX, name, " must be a finite float32, but is ", value);
  return static_cast<float>(value);
}

// A final norm without weights stands for none.
Handle* stack_of(const Context& context, const List<Part<AttentionLayer>>& attentions, const List<Part<MlpLayer>>& mlps,
                 const Norm& final_norm) {
  require(attentions.size() >= 1 && attentions.size() == mlps.size(),
          "a stack needs one or more attention layers and as many MLP layers, but got ", attentions.size(), " and ",
          mlps.size());
  Stack stack;
  stack.final_norm = final_norm;
  if (!final_norm.weight) stack.final_norm.width = attentions[0].on(context).norm.width;
  for (int64_t layer = 0; layer < attentions.size(); ++layer) {
    const auto& [attention, mlp] =
        stack.blocks.emplace_back(Block{attentions[layer].on(context), mlps[layer].on(context)});
    require(attention.norm.width == stack.width() && mlp.norm.width == stack.width(), "block ", layer,
            " must have the final norm's width, ", stack.width());
    require(attention.heads == stack.heads(), "block ", layer, " must have the heads of block 0");
  }
  require(!has_experts(stack) || !has_output_norms(stack), "a stack with experts cannot have output norms");
  return new StackHandle(context, std::move(stack));
}

}  // namespace

Activation activation_named(const char* name) {
  constexpr std::pair<const char*, Activation> kNames[] = {
      {"identity", Activation::kIdentity},    {"gelu_tanh", Activation::kGeluTanh}, {"gelu", Activation::kGelu},
      {"quick_gelu", Activation::kQuickGelu}, {"relu", Activation::kRelu},          {"silu", Activation::kSilu}};
  for (const auto& [known, activation] : kNames) {
    if (std::strcmp(name, known) == 0) return activation;
  }
  reject("activation must be identity, gelu_tanh, gelu, quick_gelu, relu or silu");
}

int64_t axis_of(const Tensor& tensor, int axis) {
  require(tensor.size(axis) >= 1 && tensor.size(axis) <= kLargestAxis, "axis ", axis, " of ", tensor.name(),
          " must have a size from 1 to ", kLargestAxis, ", but has size ", tensor.size(axis));
  return tensor.size(axis);
}

Handle* layer_norm(const Context& context, const UnalignedTensor& weight, const UnalignedTensor& bias, double epsilon) {
  return norm_of(context, weight, bias.has_shape_of(weight.has_shape({kAnySize})), epsilon);
}

Handle* rms_norm(const Context& context, const UnalignedTensor& weight, double epsilon) {
  return norm_of(context, weight.has_shape({kAnySize}), {}, epsilon);
}

Handle* offset_rms_norm(const Context& context, const UnalignedTensor& weight, double epsilon) {
  return norm_of(context, weight.has_shape({kAnySize}), {}, epsilon, 1);
}

Linear first_matrix(const Tensor& weight) {
  require_floats(weight);
  Linear linear{
      {weight.data(), weight.type()}, {}, axis_of(weight, weight.ndim() - 2), axis_of(weight, weight.ndim() - 1)};
  linear.column_major = !is_row_major(weight);
  require(!linear.column_major || (weight.stride(-2) == 1 && weight.stride(-1) == linear.rows),
          weight.ndim() == 2 ? "weight" : "each matrix of weight",
          " must be contiguous or the transpose of a contiguous tensor, but has strides ", weight.stride(-2), " and ",
          weight.stride(-1));
  return linear;
}

Linear first_matrix(const char* format, const Tensor& codes, const Tensor& scales, int64_t columns) {
  require(columns >= 1 && columns <= kLargestAxis, "columns must be from 1 to ", kLargestAxis, ", but is ", columns);
  const Format known = format_named(format);
  Linear linear{{codes.has_type(Type::kUint8).data()}, {}, axis_of(codes, codes.ndim() - 2), columns, known.coding};
  linear.has_zero_points = known.has_zero_points;
  linear.scales = scales.has_type(Type::kFloat32).data<float>();
  if (codes.ndim() == 2) {
    codes.has_shape({linear.rows, linear.row_bytes()}).is_contiguous();
    scales.has_shape({linear.rows, kAnySize}).is_contiguous();
  } else {
    require(is_row_major(codes.has_shape({kAnySize, linear.rows, linear.row_bytes()})) &&
                is_row_major(scales.has_shape({codes.size(0), linear.rows, kAnySize})),
            "each matrix of codes and of scales must be contiguous");
  }
  // Two sizes of group give one count only if a row is a single group, and then they mean the same.
  const int smallest_shift = known.coding == Coding::kInt4 || known.coding == Coding::kInt8 ? 5 : 7;
  while (linear.groups() != scales.size(-1) && linear.group_shift > smallest_shift) --linear.group_shift;
  require(linear.groups() == scales.size(-1), "scales must have one value for every ",
          smallest_shift == 5 ? "32, 64 or 128" : "128", " of ", columns, " columns, but has ", scales.size(-1));
  return linear;
}

Handle* matrix(const Context& context, const UnalignedTensor& weight, const UnalignedTensor& bias) {
  return with_bias(context, first_matrix(weight.has_shape({kAnySize, kAnySize})), bias);
}

Handle* quantized_matrix(const Context& context, const char* format, const Tensor& codes, const Tensor& scales,
                         int64_t columns, const UnalignedTensor& bias) {
  return with_bias(context, first_matrix(format, codes.has_shape({kAnySize, kAnySize}), scales, columns), bias);
}

Handle* reordered(const Context& context, const Part<Linear>& matrix, const Tensor& input_order) {
  Linear linear = matrix.on(context);
  require(linear.input_order == nullptr, "matrix already has an input order");
  linear.input_order = input_order.has_type(Type::kInt32).has_shape({linear.columns}).is_contiguous().data<int32_t>();
  return new Part(context, linear);
}

Handle* rows_of(const Context& context, const Part<Linear>& matrix, int64_t first, int64_t count) {
  Linear linear = matrix.on(context);
  require(!linear.column_major, "matrix must be row-major, or its rows would not lie together");
  require(first >= 0 && count >= 1 && count <= linear.rows - first, "matrix has ", linear.rows, " rows, and so not ",
          count, " from row ", first, " on");
  linear.weight.data = linear.weight.as<char>() + first * linear.row_bytes();
  if (linear.bias) linear.bias = linear.bias + first;
  if (linear.coded()) linear.scales += first * linear.groups();
  linear.rows = count;
  return new Part(context, linear);
}

Handle* attention_of(const Context& context, const Part<Norm>& norm, const List<Part<Linear>>& qkv,
                     const Part<Linear>& output, const List<Part<Norm>>& head_norms, int64_t heads, int64_t key_heads,
                     double scale, int64_t window) {
  require(qkv.size() == 1 || qkv.size() == 3, "qkv must hold one matrix or three, but holds ", qkv.size());
  require(head_norms.size() == 0 || head_norms.size() == 2, "head_norms must hold no norm or two, but holds ",
          head_norms.size());
  require(window >= 0, "window must not be negative, but is ", window);
  const Norm& input = norm.on(context);
  AttentionLayer layer{input,
                       matrices_of(context, qkv, "qkv", input),
                       into_stream(output.on(context), "output", input),
                       heads_of(output.on(context), heads, key_heads),
                       {{}, {}, static_cast<float>(scale), static_cast<int32_t>(std::min(window, kLargestAxis))}};
  const auto& [queries, keys, values] = layer.qkv.parts;
  require(layer.qkv.outputs() == layer.heads.qkv_width() &&
              (qkv.size() == 1 || (queries.rows == layer.heads.width() && keys.rows == values.rows)),
          "qkv must have ", layer.heads.width(), " rows of queries, and ", layer.heads.key_width(),
          " each of keys and values");
  if (head_norms.size() == 2) {
    layer.scoring.query_norm = head_norm(head_norms[0].on(context), layer.heads);
    layer.scoring.key_norm = head_norm(head_norms[1].on(context), layer.heads);
  }
  return new Part(context, layer);
}

MlpLayer mlp_layer(const Context& context, const Norm& input, const List<Part<Linear>>& up, const Part<Linear>& down,
                   Activation activation) {
  require(up.size() == 1 || up.size() == 2, "up must hold one matrix, or a gate and one, but holds ", up.size());
  MlpLayer layer{input, matrices_of(context, up, "up", input), into_stream(down.on(context), "down", input),
                 activation};
  layer.up.gated = up.size() == 2;
  for (int32_t index = 0; index < layer.up.count; ++index) {
    require(layer.up.parts[index].rows == layer.down.columns, "up[", index,
            "] must have as many rows as down has columns, ", layer.down.columns, ", but has ",
            layer.up.parts[index].rows);
  }
  return layer;
}

Handle* mlp_of(const Context& context, const Part<Norm>& norm, const List<Part<Linear>>& up, const Part<Linear>& down,
               const char* activation) {
  return new Part(context, mlp_layer(context, norm.on(context), up, down, activation_named(activation)));
}

Handle* partly_rotated(const Context& context, const Part<AttentionLayer>& attention, int64_t rotated) {
  AttentionLayer layer = attention.on(context);
  require(rotated >= 2 && rotated <= layer.heads.size && rotated % 2 == 0,
          "rotated must be an even number from 2 to a head's size, ", layer.heads.size, ", but is ", rotated);
  layer.heads.unrotated = layer.heads.size - rotated;
  return new Part(context, layer);
}

Handle* normed_attention(const Context& context, const Part<AttentionLayer>& attention, const Part<Norm>& output_norm) {
  return with_output_norm(context, attention.on(context), output_norm.on(context));
}

Handle* normed_mlp(const Context& context, const Part<MlpLayer>& mlp, const Part<Norm>& output_norm) {
  return with_output_norm(context, mlp.on(context), output_norm.on(context));
}

Handle* make_stack(const Context& context, const List<Part<AttentionLayer>>& attentions,
                   const List<Part<MlpLayer>>& mlps, const Part<Norm>& final_norm) {
  return stack_of(context, attentions, mlps, final_norm.on(context));
}

Handle* stack_without_norm(const Context& context, const List<Part<AttentionLayer>>& attentions,
                           const List<Part<MlpLayer>>& mlps) {
  return stack_of(context, attentions, mlps, {});
}

Handle* scaled(const Context& context, const StackHandle& blocks, double table, double inputs, double residual,
               double logits) {
  Stack stack = blocks.on(context);
  stack.scales = {finite(table, "table"), finite(inputs, "inputs"), finite(residual, "residual"),
                  finite(logits, "logits")};
  require(residual == 1 || !has_experts(stack), "residual must be 1 in a stack with experts, but is ", residual);
  return new StackHandle(context, std::move(stack));
}

Handle* soft_capped(const Context& context, const StackHandle& blocks, double cap) {
  Stack stack = blocks.on(context);
  stack.logit_cap = finite(cap, "cap");
  require(stack.logit_cap > 0, "cap must be positive, but is ", cap);
  return new StackHandle(context, std::move(stack));
}

Handle* with_local_rope(const Context& context, const StackHandle& blocks, const Tensor& frequencies,
                        double amplitude) {
  Stack stack = blocks.on(context);
  stack.local_frequencies =
      frequencies.has_type(Type::kFloat32).has_shape({stack.heads().rope_pairs()}).is_contiguous().data<float>();
  stack.local_amplitude = finite(amplitude, "amplitude");
  return new StackHandle(context, std::move(stack));
}

Handle* language_model(const Context& context, const StackHandle& blocks, const List<Part<Linear>>& tables,
                       const List<Part<Norm>>& head_norm, const Part<Linear>& head) {
  require(tables.size() == 1 || tables.size() == 2, "tables must hold one matrix or two, but holds ", tables.size());
  require(head_norm.size() <= 1, "head_norm must hold no norm or one, but holds ", head_norm.size());
  Stack stack = blocks.on(context);
  require(static_cast<bool>(stack.final_norm.weight), "the stack of a language model must have a final norm");
  const auto of_width = [&](const Linear& linear, const char* name) {
    require(linear.columns == stack.width(), name, " must have the stack's width, ", stack.width(), ", but has ",
            linear.columns, " columns");
    return linear;
  };
  stack.token_table = of_width(tables[0].on(context), "tables[0]");
  stack.position_table = tables.size() == 2 ? of_width(tables[1].on(context), "tables[1]") : Linear{};
  require(!stack.token_table.bias && !stack.position_table.bias, "tables must have no biases");
  require(stack.token_table.input_order == nullptr && stack.position_table.input_order == nullptr,
          "tables must have no input order");
  stack.head_norm = head_norm.size() == 1 ? head_norm[0].on(context) : Norm{};
  require(head_norm.size() == 0 || stack.head_norm.width == stack.width(), "head_norm must have the stack's width, ",
          stack.width());
  stack.head = of_width(head.on(context), "head");
  return new StackHandle(context, std::move(stack));
}

}  // namespace opsmith::inference
