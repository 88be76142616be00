#include "model/checkpoint.hpp"

#include <algorithm>
#include <set>

#include "model/expert_tensors.hpp"
#include "model/messages.hpp"

namespace opsmith::model {
namespace {

bool hold_the_same(const StoredTensor& one, const StoredTensor& other) {
  if (one.dtype != other.dtype || one.shape != other.shape) return false;
  constexpr uint64_t kPiece = uint64_t{1} << 18;
  std::string first;
  std::string second;
  for (uint64_t done = 0; done < one.bytes && first == second; done += kPiece) {
    first.resize(std::min(kPiece, one.bytes - done));
    second.resize(first.size());
    one.file->read(one.offset + done, first.size(), first.data());
    other.file->read(other.offset + done, second.size(), second.data());
  }
  return first == second;
}

bool hold_the_same(const Part& one, const Part& other) {
  if (!one.packed || !other.packed) return hold_the_same(*one.weight, *other.weight);
  return one.packed->scheme == other.packed->scheme &&
         std::ranges::equal(one.packed->tensors, other.packed->tensors,
                            [](auto* first, auto* second) { return hold_the_same(*first, *second); });
}

// The scales and zero points with which a quantized checkpoint would round activations or its KV cache.
bool is_for_activations(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  for (const std::string start : {"input", "output", "activation", "q", "k", "v", "kv", "prob"}) {
    if (last == start + "_scale" || last == start + "_zero_point" || last == start + "_scale_ub") return true;
  }
  return false;
}

// The op takes a layer's experts as one tensor.
void require_alike(const Part& part, const Part& first) {
  if (part.packed && !part.packed->input_order.empty()) {
    part.packed->group_indices->refuse(
        "scatters an expert's groups (desc_act), which opsmith reads only outside the experts");
  }
  const auto storage = [](const Part& each) {
    if (!each.packed) return each.weight->dtype;
    return each.packed->format() + (" in groups of " + std::to_string(each.packed->group_size()));
  };
  if (storage(part) == storage(first)) return;
  part.weight->refuse("is " + storage(part) + " and " + shown(first.weight->name) + " is " + storage(first) +
                      ", but opsmith needs a layer's experts to be stored alike");
}

// What the names of the base's tensors start with. A checkpoint that was saved from the base has no prefix.
std::string base_prefix(const Config& config, const StoredTensors& tensors) {
  const Family& family = *config.family;
  const std::string base = family.base + ".";
  std::vector<std::string> prefixes = {base, ""};
  if (config.is_multimodal) {
    const std::string text = family.multimodal->text_model + ".";
    prefixes = {text + base, base + text, text};
  }
  const auto found = std::ranges::find_if(
      prefixes, [&](const std::string& prefix) { return tensors.contains(prefix + family.final_norm + ".weight"); });
  return found == prefixes.end() ? prefixes.front() : *found;
}

// Finds the parts by their names, and notes which tensors that leaves.
class PartFinder {
 public:
  PartFinder(const std::filesystem::path& folder, const Config& config, const StoredTensors& tensors)
      : folder_(folder),
        config_(config),
        family_(*config.family),
        tensors_(tensors),
        base_(base_prefix(config, tensors)) {}

  Part final_norm() { return norm(base_ + family_.final_norm, config_.width); }

  Part position_table() {
    const std::string name = base_ + family_.position_table;
    return family_.position_table.empty() ? Part{} : named(name, table(name, config_.max_length));
  }

  // As in transformers: either of two tied tensors will do, and two that differ are not tied whatever the config says.
  std::pair<Part, Part> token_table_and_head() {
    const std::string table_name = base_ + family_.token_table;
    const std::string nested =
        config_.is_multimodal ? family_.multimodal->text_model + "." + family_.head : family_.head;
    const std::string head_name = has_weight(nested) ? nested : family_.head;
    const bool lacks_head = config_.ties_head && !has_weight(head_name);
    const bool lacks_table = config_.ties_head && !lacks_head && !has_weight(table_name);
    const Part tokens = table(lacks_table ? head_name : table_name, config_.vocabulary);
    Part head = lacks_head || lacks_table ? tokens : weight(head_name, config_.vocabulary, config_.width, false);
    if (config_.ties_head && head.weight != tokens.weight && hold_the_same(tokens, head)) head = tokens;
    return {named(table_name, tokens), modules_[family_.head] = head};
  }

  BlockParts block(size_t layer) {
    const std::string prefix = base_ + family_.blocks + "." + std::to_string(layer) + ".";
    const std::string attention = prefix + family_.attention + ".";
    const int64_t queries = config_.heads * config_.head_size;
    const int64_t keys = config_.key_heads * config_.head_size;

    BlockParts parts;
    parts.attention_norm = norm(prefix + family_.attention_norm, config_.width);
    for (const std::string& name : family_.qkv) {
      const int64_t rows = family_.qkv.size() == 1 ? queries + 2 * keys : parts.qkv.empty() ? queries : keys;
      parts.qkv.push_back(matrix(attention + name, rows, config_.width, config_.qkv_bias));
    }
    parts.output = matrix(attention + family_.output, config_.width, queries, config_.output_bias);
    for (const std::string& name : family_.head_norms) {
      parts.head_norms.push_back(norm(attention + name, config_.head_size));
    }
    parts.mlp_norm = norm(prefix + family_.mlp_norm, config_.width);
    for (const std::string& name : family_.post_norms) parts.post_norms.push_back(norm(prefix + name, config_.width));
    if (const LayerConfig& own = config_.layers[layer]; own.has_experts) {
      find_experts(prefix + published_mlp(family_) + ".", own.mlp_width, parts);
    } else {
      parts.mlp = mlp(prefix + family_.mlp + ".", family_.up, family_.down, own.mlp_width);
    }

    // Old versions of transformers saved the causal mask and RoPE's frequencies. All now make them from the config.
    for (const char* buffer : {"bias", "masked_bias", "rotary_emb.inv_freq"}) used_.insert(attention + buffer);
    return parts;
  }

  void require_nothing_left() const {
    for (const auto& [name, tensor] : tensors_) {
      // The value head that reinforcement learning adds has no bearing on the logits.
      if (used_.contains(name) || name == base_ + "rotary_emb.inv_freq" || name.starts_with("v_head.")) continue;
      if ((config_.schemes && is_for_activations(name)) || is_for_images(name)) continue;
      tensor.refuse("has no place in the " + family_.model_type +
                    " that config.json describes, and leaving it out could change the results");
    }
  }

  std::map<std::string, Part> modules() && { return std::move(modules_); }

 private:
  MlpParts mlp(const std::string& prefix, const std::vector<std::string>& up, const std::string& down, int64_t width) {
    MlpParts parts;
    for (const std::string& name : up) {
      parts.up.push_back(
          matrix(prefix + name, family_.fuses_gate ? 2 * width : width, config_.width, config_.mlp_bias));
    }
    parts.down = matrix(prefix + down, config_.width, width, config_.mlp_bias);
    return parts;
  }

  void find_experts(const std::string& prefix, int64_t shared_width, BlockParts& parts) {
    const Experts& names = *family_.experts;
    parts.router = matrix(prefix + names.router, config_.experts.count, config_.width, false);
    for (int64_t index = 0; index < config_.experts.count; ++index) {
      const std::string own = prefix + names.list + "." + std::to_string(index) + ".";
      const MlpParts& expert = parts.experts.emplace_back(mlp(own, names.up, names.down, config_.experts.width));
      for (const Part& part : expert.up) require_alike(part, parts.experts[0].up[0]);
      require_alike(expert.down, parts.experts[0].down);
    }
    if (shared_width == 0) return;
    parts.mlp = mlp(prefix + names.shared + ".", family_.up, family_.down, shared_width);
    parts.shared_gate = matrix(prefix + names.shared_gate, 1, config_.width, false);
  }

  bool is_for_images(const std::string& name) const {
    return config_.is_multimodal && std::ranges::any_of(family_.multimodal->unread, [&](const std::string& module) {
             return name.starts_with(module + ".") || name.starts_with(family_.base + "." + module + ".");
           });
  }

  // For a module of the base.
  Part named(const std::string& name, const Part& part) {
    return modules_[family_.base + "." + name.substr(base_.size())] = part;
  }

  bool has_weight(const std::string& name) const {
    return tensors_.contains(name + ".weight") || codes_of(tensors_, name) != nullptr;
  }

  Part table(const std::string& name, int64_t rows) {
    Part part = weight(name, rows, config_.width, false);
    if (part.packed && (part.packed->scheme.is_column_major() || !part.packed->input_order.empty())) {
      part.weight->refuse("is an embedding, which opsmith does not read in AWQ's or GPTQ's layout, or with a g_idx");
    }
    return part;
  }

  Part norm(const std::string& name, int64_t width) {
    return named(name, {take(name + ".weight", {width}),
                        family_.norm == NormKind::kLayer ? take(name + ".bias", {width}) : nullptr});
  }

  Part matrix(const std::string& name, int64_t rows, int64_t columns, bool has_bias) {
    Part part = weight(name, rows, columns, family_.transposed);
    if (has_bias) part.bias = take(name + ".bias", {rows});
    return named(name, part);
  }

  // Only floats are ever transposed: every scheme has its own layout.
  Part weight(const std::string& name, int64_t rows, int64_t columns, bool is_transposed) {
    const StoredTensor* codes = codes_of(tensors_, name);
    if (codes == nullptr) {
      return {take(name + ".weight", is_transposed ? std::vector{columns, rows} : std::vector{rows, columns})};
    }
    if (!config_.schemes || config_.schemes->empty()) {
      codes->refuse("is " + codes->dtype +
                    ", but must be F32, F16 or BF16, as config.json has no \"quantization_config\" for weights");
    }
    const auto packed =
        std::make_shared<const PackedMatrix>(find_packed_matrix(tensors_, *config_.schemes, name, rows, columns));
    for (const StoredTensor* tensor : packed->tensors) used_.insert(tensor->name);
    // AutoGPTQ gave every matrix a bias.
    const auto bias = tensors_.find(name + ".bias");
    if (bias != tensors_.end() && bias->second.is_all_zeros()) used_.insert(bias->first);
    return {packed->codes, nullptr, packed};
  }

  const StoredTensor* take(const std::string& name, const std::vector<int64_t>& shape) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) {
      throw Error(printable(to_utf8(folder_)) + ": config.json calls for the tensor " + shown(name) +
                  ", but no safetensors file has it");
    }
    const StoredTensor& tensor = found->second;
    tensor.require_floats();
    tensor.require_shape(shape);
    used_.insert(name);
    return &tensor;
  }

  const std::filesystem::path& folder_;
  const Config& config_;
  const Family& family_;
  const StoredTensors& tensors_;
  std::string base_;
  std::set<std::string> used_;
  std::map<std::string, Part> modules_;
};

}  // namespace

Type Checkpoint::dtype() const {
  const Part& floats = blocks[0].output.packed ? final_norm : blocks[0].output;
  return config.dtype.value_or(*floats.weight->float_type());
}

bool Checkpoint::is_quantized() const {
  return std::ranges::any_of(modules, [](const auto& each) { return each.second.packed != nullptr; });
}

Checkpoint open_checkpoint(const std::filesystem::path& folder) {
  Checkpoint checkpoint;
  checkpoint.config = read_config(folder);
  StoredTensors tensors = open_model_tensors(folder);
  name_experts_as_published(tensors, checkpoint.config, base_prefix(checkpoint.config, tensors));
  checkpoint.tensors = std::make_unique<const StoredTensors>(std::move(tensors));
  PartFinder finder(folder, checkpoint.config, *checkpoint.tensors);
  for (size_t layer = 0; layer < checkpoint.config.layers.size(); ++layer) {
    checkpoint.blocks.push_back(finder.block(layer));
  }
  checkpoint.final_norm = finder.final_norm();
  checkpoint.position_table = finder.position_table();
  std::tie(checkpoint.token_table, checkpoint.head) = finder.token_table_and_head();
  finder.require_nothing_left();
  checkpoint.modules = std::move(finder).modules();
  if (checkpoint.config.schemes && !checkpoint.config.schemes->empty() && !checkpoint.is_quantized()) {
    throw Error(printable(to_utf8(folder)) +
                ": config.json has a \"quantization_config\", but no matrix is quantized\n"
                "  fix: if the weights were decoded on purpose, remove the key");
  }
  return checkpoint;
}

}  // namespace opsmith::model
