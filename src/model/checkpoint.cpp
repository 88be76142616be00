#include "model/checkpoint.hpp"

#include <algorithm>
#include <set>

#include "model/messages.hpp"

namespace opsmith::model {
namespace {

bool hold_the_same(const StoredTensor& one, const StoredTensor& other) {
  if (one.dtype != other.dtype) return false;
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

// Finds the parts by their names, and notes which tensors that leaves.
class PartFinder {
 public:
  PartFinder(const std::filesystem::path& folder, const Config& config, const StoredTensors& tensors)
      : folder_(folder), config_(config), family_(*config.family), tensors_(tensors) {
    // A checkpoint that was saved from the base has no prefix.
    if (!tensors.contains(family_.final_norm + ".weight")) base_ = family_.base + ".";
  }

  Part final_norm() { return norm(base_ + family_.final_norm, config_.width); }

  Part position_table() {
    return family_.position_table.empty() ? Part{} : table(base_ + family_.position_table, config_.max_length);
  }

  // As in transformers: either of two tied tensors will do, and two that differ are not tied whatever the config says.
  std::pair<Part, Part> token_table_and_head() {
    const std::string table_name = base_ + family_.token_table;
    const bool lacks_head = config_.ties_head && !tensors_.contains(family_.head + ".weight");
    const bool lacks_table = config_.ties_head && !lacks_head && !tensors_.contains(table_name + ".weight");
    const Part tokens = table(lacks_table ? family_.head : table_name, config_.vocabulary);
    if (lacks_head || lacks_table) return {tokens, tokens};
    const Part head = table(family_.head, config_.vocabulary);
    return {tokens, config_.ties_head && hold_the_same(*tokens.weight, *head.weight) ? tokens : head};
  }

  BlockParts block(size_t layer) {
    const std::string prefix = base_ + family_.blocks + "." + std::to_string(layer) + ".";
    const std::string attention = prefix + family_.attention + ".";
    const std::string mlp = prefix + family_.mlp + ".";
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
    for (const std::string& name : family_.up) {
      parts.up.push_back(matrix(mlp + name, config_.mlp_width, config_.width, config_.mlp_bias));
    }
    parts.down = matrix(mlp + family_.down, config_.width, config_.mlp_width, config_.mlp_bias);

    // Old versions of transformers saved the causal mask and RoPE's frequencies. All now make them from the config.
    for (const char* buffer : {"bias", "masked_bias", "rotary_emb.inv_freq"}) used_.insert(attention + buffer);
    return parts;
  }

  void require_nothing_left() const {
    for (const auto& [name, tensor] : tensors_) {
      // The value head that reinforcement learning adds has no bearing on the logits.
      if (used_.contains(name) || name == base_ + "rotary_emb.inv_freq" || name.starts_with("v_head.")) continue;
      refuse(tensor, "has no place in the " + family_.model_type +
                         " that config.json describes, and leaving it out could change the results");
    }
  }

 private:
  Part table(const std::string& name, int64_t rows) { return {take(name + ".weight", {rows, config_.width})}; }

  Part norm(const std::string& name, int64_t width) {
    return {take(name + ".weight", {width}),
            family_.norm == NormKind::kLayer ? take(name + ".bias", {width}) : nullptr};
  }

  Part matrix(const std::string& name, int64_t rows, int64_t columns, bool has_bias) {
    return {take(name + ".weight", family_.transposed ? std::vector{columns, rows} : std::vector{rows, columns}),
            has_bias ? take(name + ".bias", {rows}) : nullptr};
  }

  const StoredTensor* take(const std::string& name, const std::vector<int64_t>& shape) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) {
      throw Error(printable(to_utf8(folder_)) + ": config.json calls for the tensor " + shown(name) +
                  ", but no safetensors file has it");
    }
    const StoredTensor& tensor = found->second;
    if (!tensor.float_type()) refuse(tensor, "is " + tensor.dtype + ", but must be F32, F16 or BF16");
    if (tensor.shape != shape) {
      refuse(tensor, "has the shape " + shown(tensor.shape) + ", but config.json calls for " + shown(shape));
    }
    used_.insert(name);
    return &tensor;
  }

  [[noreturn]] static void refuse(const StoredTensor& tensor, const std::string& fault) {
    throw Error(printable(to_utf8(tensor.file->path())) + ": " + shown(tensor.name) + " " + fault);
  }

  const std::filesystem::path& folder_;
  const Config& config_;
  const Family& family_;
  const StoredTensors& tensors_;
  std::string base_;
  std::set<std::string> used_;
};

}  // namespace

Checkpoint open_checkpoint(const std::filesystem::path& folder) {
  Checkpoint checkpoint;
  checkpoint.config = read_config(folder);
  checkpoint.tensors = std::make_unique<const StoredTensors>(open_model_tensors(folder));
  PartFinder finder(folder, checkpoint.config, *checkpoint.tensors);
  for (size_t layer = 0; layer < checkpoint.config.layers.size(); ++layer) {
    checkpoint.blocks.push_back(finder.block(layer));
  }
  checkpoint.final_norm = finder.final_norm();
  checkpoint.position_table = finder.position_table();
  std::tie(checkpoint.token_table, checkpoint.head) = finder.token_table_and_head();
  finder.require_nothing_left();
  return checkpoint;
}

}  // namespace opsmith::model
