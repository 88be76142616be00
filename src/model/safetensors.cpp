#include "model/safetensors.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "base/decoder.hpp"
#include "base/json.hpp"
#include "model/messages.hpp"
#include "os/files.hpp"
#include "os/tree.hpp"

namespace opsmith::model {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxHeaderBytes = size_t{32} << 20;  // of an index too
constexpr size_t kMaxShards = 1000;
constexpr uint64_t kMaxElements = uint64_t{1} << 56;  // so that their bits can be counted
constexpr uint64_t kLengthBytes = 8;
constexpr const char* kWholeFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kDownloadAgain = "\n  fix: download or copy it again";

// 0 for an unknown one.
uint64_t bits_of_dtype(const std::string& dtype) {
  static const std::map<std::string, uint64_t> bits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},   {"U32", 32},        {"I32", 32},        {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},    {"C64", 64}};
  const auto found = bits.find(dtype);
  return found == bits.end() ? 0 : found->second;
}

bool is_list_of_sizes(const nlohmann::json& entry, const char* key) {
  const auto is_size = [](const nlohmann::json& item) { return item.is_number_unsigned() && item <= kMaxElements; };
  const auto list = entry.find(key);
  return list != entry.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_size);
}

StoredTensor tensor_of(const std::string& name, const nlohmann::json& entry, uint64_t data_start) {
  const auto fault = [&](const std::string& what) { return Error(shown(name) + " " + what + ": " + shown(entry)); };
  if (!is_list_of_sizes(entry, "shape") || !is_list_of_sizes(entry, "data_offsets") ||
      entry["data_offsets"].size() != 2 || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    throw fault("lacks a valid dtype, shape or data_offsets");
  }
  StoredTensor tensor;
  tensor.name = name;
  entry["dtype"].get_to(tensor.dtype);
  entry["shape"].get_to(tensor.shape);
  if (bits_of_dtype(tensor.dtype) == 0) throw fault("has an unknown dtype");

  uint64_t elements = 1;
  for (const int64_t size : tensor.shape) {
    if (elements != 0 && static_cast<uint64_t>(size) > kMaxElements / elements) throw fault("is too large");
    elements *= static_cast<uint64_t>(size);
  }
  const auto begin = entry["data_offsets"][0].get<uint64_t>();
  const auto end = entry["data_offsets"][1].get<uint64_t>();
  if (end < begin || (end - begin) * 8 != elements * bits_of_dtype(tensor.dtype)) {
    throw fault("has offsets that do not match its shape");
  }
  tensor.offset = data_start + begin;
  tensor.bytes = end - begin;
  return tensor;
}

void require_tiling(const StoredTensors& tensors, uint64_t data_start, uint64_t file_size) {
  std::vector<const StoredTensor*> in_order;
  for (const auto& [name, tensor] : tensors) in_order.push_back(&tensor);
  std::ranges::sort(in_order, {}, [](const StoredTensor* each) { return std::pair(each->offset, each->bytes); });
  uint64_t end = data_start;
  for (const StoredTensor* tensor : in_order) {
    if (tensor->offset < end) throw Error(shown(tensor->name) + " overlaps another tensor");
    if (tensor->offset > end) throw Error("the bytes before " + shown(tensor->name) + " belong to no tensor");
    end += tensor->bytes;
  }
  if (end != file_size) {
    throw Error(std::string(end > file_size ? "it is cut short" : "it is too long") + ": it has " +
                std::to_string(file_size) + " bytes, and its header describes " + std::to_string(end) + kDownloadAgain);
  }
}

// Refuses, by what they are, the files that most often stand where a checkpoint should.
uint64_t header_size_in(std::string_view start, uint64_t file_size) {
  if (start.starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer, not the file itself\n  fix: run `git lfs pull` in its folder");
  }
  if (start.size() < kLengthBytes) throw Error(std::string("it is empty or cut short") + kDownloadAgain);
  uint64_t size = 0;
  for (size_t index = kLengthBytes; index-- > 0;) size = size << 8 | static_cast<uint8_t>(start[index]);
  if (size > kMaxHeaderBytes) {
    throw Error("it is not a safetensors file, or its header is larger than " + size_in_words(kMaxHeaderBytes));
  }
  if (kLengthBytes + size > file_size) throw Error(std::string("it is cut short in its header") + kDownloadAgain);
  return size;
}

// From each shard's name to those of its tensors.
std::map<std::string, std::vector<std::string>> parse_index(std::string_view bytes) {
  const nlohmann::json index = parse_large_json(decode_text(bytes), kMaxTensors);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) throw Error("it has no \"weight_map\"");
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, value] : index["weight_map"].items()) {
    const std::string shard = value.is_string() ? value.get<std::string>() : "";
    const auto is_plain = [](unsigned char each) { return each >= ' ' && each != '/' && each != '\\' && each != ':'; };
    if (!shard.ends_with(".safetensors") || shard.size() > 255 || !std::ranges::all_of(shard, is_plain)) {
      throw Error("it puts " + shown(tensor) + " in " + shown(value) + ", which is not a safetensors file beside it");
    }
    shards[shard].push_back(tensor);
  }
  if (shards.size() > kMaxShards) throw Error("it lists more than " + std::to_string(kMaxShards) + " shards");
  return shards;
}

StoredTensors open_shards(const fs::path& index) {
  const std::string bytes = read_small_file(index, kMaxHeaderBytes);
  StoredTensors all;
  for (const auto& [shard, listed] : naming(index, [&] { return parse_index(bytes); })) {
    const fs::path path = index.parent_path() / path_from_utf8(shard);
    StoredTensors tensors = open_safetensors(path);
    const auto fault = [&](const std::string& what) { return Error(printable(to_utf8(path)) + ": " + what); };
    for (const std::string& name : listed) {
      if (!tensors.contains(name)) throw fault("it lacks " + shown(name) + ", which " + kIndexFile + " puts there");
    }
    all.merge(tensors);
    if (!tensors.empty()) throw fault("it holds " + shown(tensors.begin()->first) + ", and so does another shard");
    if (all.size() > kMaxTensors) throw fault("the shards hold more than " + std::to_string(kMaxTensors) + " tensors");
  }
  return all;
}

}  // namespace

std::optional<Type> StoredTensor::float_type() const {
  if (dtype == "F32") return Type::kFloat32;
  if (dtype == "F16") return Type::kFloat16;
  if (dtype == "BF16") return Type::kBfloat16;
  return std::nullopt;
}

bool StoredTensor::is_all_zeros() const {
  constexpr uint64_t kPiece = uint64_t{1} << 18;
  std::string piece;
  for (uint64_t done = 0; done < bytes; done += kPiece) {
    piece.resize(std::min(kPiece, bytes - done));
    file->read(offset + done, piece.size(), piece.data());
    if (piece.find_first_not_of('\0') != std::string::npos) return false;
  }
  return true;
}

void StoredTensor::refuse(const std::string& fault) const {
  throw Error(printable(to_utf8(file->path())) + ": " + shown(name) + " " + fault);
}

void StoredTensor::require_floats() const {
  if (!float_type()) refuse("is " + dtype + ", but must be F32, F16 or BF16");
}

void StoredTensor::require_shape(const std::vector<int64_t>& in_config) const {
  if (shape != in_config) refuse("has the shape " + shown(shape) + ", but config.json calls for " + shown(in_config));
}

StoredTensors parse_safetensors_header(std::string_view header, uint64_t file_size) {
  nlohmann::json entries;
  try {
    entries = parse_large_json(header, kMaxTensors);
  } catch (const Error& error) {
    throw Error(std::string("its header is damaged: ") + error.what() + kDownloadAgain);
  }
  if (!entries.is_object()) throw Error("its header is not a JSON object");
  const uint64_t data_start = kLengthBytes + header.size();
  StoredTensors tensors;
  for (const auto& [name, entry] : entries.items()) {
    if (name != "__metadata__") tensors.emplace(name, tensor_of(name, entry, data_start));
  }
  require_tiling(tensors, data_start, file_size);
  return tensors;
}

StoredTensors open_safetensors(const fs::path& path) {
  const auto file = std::make_shared<InputFile>(path);
  const auto piece = [&](uint64_t offset, uint64_t bytes) {
    std::string text(bytes, '\0');
    file->read(offset, bytes, text.data());
    return text;
  };
  StoredTensors tensors = naming(path, [&] {
    const uint64_t size = header_size_in(piece(0, std::min<uint64_t>(file->size(), 32)), file->size());
    return parse_safetensors_header(piece(kLengthBytes, size), file->size());
  });
  for (auto& [name, tensor] : tensors) tensor.file = file;
  return tensors;
}

StoredTensors open_model_tensors(const fs::path& folder) {
  // By name, so that a broken link or a pipe is reported as what it is.
  std::set<fs::path> names;
  std::set<fs::path> extensions;
  for (const fs::path& path : list_folder(folder)) {
    names.insert(path.filename());
    extensions.insert(path.extension());
  }
  const std::string start = printable(to_utf8(folder));
  if (names.contains("adapter_config.json")) {
    throw Error(start +
                " has an adapter_config.json, but opsmith does not apply adapters\n"
                "  fix: merge it into the model with peft's merge_and_unload(), and save that in a new folder");
  }
  if (names.contains(kWholeFile)) return open_safetensors(folder / kWholeFile);
  if (names.contains(kIndexFile)) return open_shards(folder / kIndexFile);

  const std::string missing = start + " has neither " + kWholeFile + " nor " + kIndexFile;
  if (extensions.contains(".bin") || extensions.contains(".pt") || extensions.contains(".pth")) {
    throw Error(missing +
                ". It has pickles, which can run code, so opsmith does not open them\n"
                "  fix: if you trust them, convert them with transformers: "
                "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder)");
  }
  throw Error(missing + "\n  fix: download the model's weights in safetensors format, as transformers saves them");
}

}  // namespace opsmith::model
