#include "engine/describer.hpp"

namespace opsmith::engine {

Describer::Describer(const OpCaller& op, const model::Checkpoint& checkpoint, const std::vector<Weight>& weights,
                     std::deque<runtime::OwnedHandle>& handles)
    : op_(op), checkpoint_(checkpoint), config_(checkpoint.config), handles_(handles) {
  for (const Weight& weight : weights) weights_[weight.source] = &weight;
}

Describer::Handle Describer::language_model(const std::optional<TensorView>& local_frequencies) {
  const model::Multipliers& by = config_.multipliers;
  Handle blocks = make("scaled", stack(0, checkpoint_.blocks.size()), by.table, by.embeddings, by.residual, by.logits);
  if (config_.logit_cap) blocks = make("soft_capped", blocks, *config_.logit_cap);
  if (config_.local_rope) blocks = make("with_local_rope", blocks, local_frequencies, config_.local_rope->amplitude());

  OpCaller::Handles tables = {matrix(checkpoint_.token_table)};
  if (checkpoint_.position_table.weight != nullptr) tables.push_back(matrix(checkpoint_.position_table));
  return make("language_model", blocks, tables, OpCaller::Handles{}, matrix(checkpoint_.head));
}

Describer::Handle Describer::block(size_t layer) {
  return make("scaled", stack(layer, layer + 1), 1.0, 1.0, config_.multipliers.residual, 1.0);
}

Describer::Handle Describer::stack(size_t first, size_t end) {
  OpCaller::Handles attentions;
  OpCaller::Handles mlps;
  for (size_t layer = first; layer < end; ++layer) {
    const model::BlockParts& parts = checkpoint_.blocks[layer];
    attentions.push_back(attention_layer(layer));
    mlps.push_back(parts.experts.empty() ? mlp_layer(parts) : expert_layer(parts));
    if (parts.post_norms.empty()) continue;
    attentions.back() = make("normed_attention", attentions.back(), norm(parts.post_norms[0]));
    mlps.back() = make("normed_mlp", mlps.back(), norm(parts.post_norms[1]));
  }
  return make("stack", attentions, mlps, norm(checkpoint_.final_norm));
}

Describer::Handle Describer::attention_layer(size_t layer) {
  const model::BlockParts& parts = checkpoint_.blocks[layer];
  const Handle attention = make("attention_of", norm(parts.attention_norm), each(&Describer::matrix, parts.qkv),
                                matrix(parts.output), each(&Describer::norm, parts.head_norms), config_.heads,
                                config_.key_heads, config_.layers[layer].scale, config_.layers[layer].window);
  const int64_t rotated = config_.rope ? 2 * config_.rope->pairs() : config_.head_size;
  return rotated == config_.head_size ? attention : make("partly_rotated", attention, rotated);
}

Describer::Handle Describer::mlp_layer(const model::BlockParts& parts) {
  return make("mlp_of", norm(parts.mlp_norm), up_of(parts.mlp), matrix(parts.mlp.down), config_.activation.c_str());
}

Describer::Handle Describer::expert_layer(const model::BlockParts& parts) {
  const Handle routed = make("experts_of", norm(parts.mlp_norm), matrix(parts.router), up_of(parts.experts),
                             stacked(parts.experts[0].down, config_.experts.count), config_.activation.c_str(),
                             config_.experts.top_k, config_.experts.normalizes);
  if (parts.mlp.up.empty()) return routed;
  return make("with_shared_expert", routed, up_of(parts.mlp), matrix(parts.mlp.down), matrix(parts.shared_gate));
}

OpCaller::Handles Describer::up_of(const model::MlpParts& mlp) {
  if (!config_.family->fuses_gate) return each(&Describer::matrix, mlp.up);
  const Handle fused = matrix(mlp.up[0]);
  const int64_t rows = weights_.at(mlp.up[0].weight)->rows() / 2;
  return {make("rows_of", fused, int64_t{0}, rows), make("rows_of", fused, rows, rows)};
}

OpCaller::Handles Describer::up_of(std::span<const model::MlpParts> experts) {
  OpCaller::Handles handles;
  for (const model::Part& part : experts[0].up) handles.push_back(stacked(part, std::ssize(experts)));
  return handles;
}

OpCaller::Handles Describer::each(Handle (Describer::*describe)(const model::Part&),
                                  const std::vector<model::Part>& parts) {
  OpCaller::Handles handles;
  for (const model::Part& part : parts) handles.push_back((this->*describe)(part));
  return handles;
}

std::optional<TensorView> Describer::vector(const model::StoredTensor* tensor) const {
  if (tensor == nullptr) return std::nullopt;
  const Weight& weight = *weights_.at(tensor);
  return OpCaller::view(weight.data, weight.type, {weight.columns()});
}

Describer::Handle Describer::norm(const model::Part& part) {
  const model::Family& family = *config_.family;
  if (family.norm == model::NormKind::kLayer) {
    return make("layer_norm", vector(part.weight), vector(part.bias), config_.epsilon);
  }
  return make(family.norm_offset == 0 ? "rms_norm" : "offset_rms_norm", vector(part.weight), config_.epsilon);
}

Describer::Handle Describer::matrix(const model::Part& part) {
  const Weight& weight = *weights_.at(part.weight);
  if (!weight.quantization) {
    return make("matrix", OpCaller::view(weight.data, weight.type, {weight.rows(), weight.columns()}),
                vector(part.bias));
  }
  const Handle codes = make("quantized_matrix", weight.quantization->format,
                            OpCaller::view(weight.data, Type::kUint8, {weight.rows(), weight.row_bytes()}),
                            OpCaller::view(weight.scales, Type::kFloat32, {weight.rows(), weight.groups()}),
                            weight.columns(), vector(part.bias));
  return weight.input_order == nullptr ? codes : make("reordered", codes, vector(weight.input_order));
}

Describer::Handle Describer::stacked(const model::Part& first, int64_t experts) {
  const Weight& weight = *weights_.at(first.weight);
  const auto view = [&](std::byte* data, Type type, int64_t columns) {
    return OpCaller::view(data, type, {experts, weight.rows(), columns});
  };
  if (!weight.quantization)
    return make("expert_matrices", view(weight.data, weight.type, weight.columns()), std::nullopt);
  return make("quantized_expert_matrices", weight.quantization->format,
              view(weight.data, Type::kUint8, weight.row_bytes()), view(weight.scales, Type::kFloat32, weight.groups()),
              weight.columns(), std::nullopt);
}

}  // namespace opsmith::engine
