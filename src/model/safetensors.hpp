// Finds the tensors in safetensors files. A file is
//
//   | N: 8 bytes, little-endian | header: N bytes of JSON | the tensors' bytes, with no gap or overlap |
//
// and its header maps each name to {"dtype": "BF16", "shape": [2, 3], "data_offsets": [begin, end]}.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "opsmith/tensor.hpp"
#include "os/input_file.hpp"

namespace opsmith::model {

inline constexpr size_t kMaxTensors = size_t{1} << 18;

struct StoredTensor {
  std::string name;
  std::string dtype;  // as the format spells it
  std::vector<int64_t> shape;
  uint64_t offset = 0;  // in the file
  uint64_t bytes = 0;
  std::shared_ptr<InputFile> file;

  // Nothing unless it is float32, float16 or bfloat16.
  std::optional<Type> float_type() const;

  // For a small tensor, whose bytes are a whole number of elements.
  template <class Element>
  std::vector<Element> values() const {
    std::vector<Element> all(bytes / sizeof(Element));
    file->read(offset, all.size() * sizeof(Element), all.data());
    return all;
  }
  bool is_all_zeros() const;

  // These throw Error with the names of the file and the tensor.
  [[noreturn]] void refuse(const std::string& fault) const;
  void require_floats() const;
  void require_shape(const std::vector<int64_t>& in_config) const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The tensors of a file of `file_size` bytes with this header. Their `file` is left null. Throws Error.
StoredTensors parse_safetensors_header(std::string_view header, uint64_t file_size);

// These throw Error with the name of the file at fault.
StoredTensors open_safetensors(const std::filesystem::path& path);
// The folder's model.safetensors, or else the shards that its model.safetensors.index.json lists.
StoredTensors open_model_tensors(const std::filesystem::path& folder);

}  // namespace opsmith::model
