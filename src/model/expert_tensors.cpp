#include "model/expert_tensors.hpp"

#include <utility>
#include <vector>

namespace opsmith::model {
namespace {

// A tensor whose new name is taken keeps its old one, for which the model has no place.
void rename_prefix(StoredTensors& tensors, const std::string& from, const std::string& to) {
  if (from == to) return;
  for (auto old = tensors.lower_bound(from); old != tensors.end() && old->first.starts_with(from);) {
    StoredTensor tensor = old->second;
    tensor.name = to + old->first.substr(from.size());
    old = tensors.emplace(tensor.name, tensor).second ? tensors.erase(old) : std::next(old);
  }
}

// The tensor list + stacked is [experts, matrices.size() * rows, columns].
void unstack(StoredTensors& tensors, const std::string& list, const std::string& stacked,
             const std::vector<std::string>& matrices, int64_t experts, int64_t rows, int64_t columns) {
  const auto found = tensors.find(list + stacked);
  if (found == tensors.end()) return;
  const StoredTensor& whole = found->second;
  whole.require_floats();
  whole.require_shape({experts, std::ssize(matrices) * rows, columns});
  StoredTensor slice = whole;
  slice.shape = {rows, columns};
  slice.bytes = whole.bytes / experts / matrices.size();
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const std::string& matrix : matrices) {
      slice.name = list;
      slice.name.append(std::to_string(expert)).append(".").append(matrix).append(".weight");
      if (!tensors.emplace(slice.name, slice).second) whole.refuse("holds experts that have tensors of their own too");
      slice.offset += slice.bytes;
    }
  }
  if (tensors.size() > kMaxTensors) whole.refuse("brings the matrices to more than " + std::to_string(kMaxTensors));
  tensors.erase(found);
}

}  // namespace

const std::string& published_mlp(const Family& family) {
  return family.experts->old_mlp.empty() ? family.mlp : family.experts->old_mlp;
}

void name_experts_as_published(StoredTensors& tensors, const Config& config, const std::string& base) {
  const Family& family = *config.family;
  const ExpertsConfig& sizes = config.experts;
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    if (!config.layers[layer].has_experts) continue;
    const Experts& names = *family.experts;
    const std::string block = base + family.blocks + "." + std::to_string(layer) + ".";
    const std::string mlp = block + published_mlp(family) + ".";
    rename_prefix(tensors, block + family.mlp + ".", mlp);
    const std::string list = mlp + names.list + ".";
    unstack(tensors, list, names.stacked_up, names.up, sizes.count, sizes.width, config.width);
    unstack(tensors, list, names.stacked_down, {names.down}, sizes.count, config.width, sizes.width);
  }
}

}  // namespace opsmith::model
