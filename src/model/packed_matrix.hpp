// A quantized matrix as a checkpoint holds it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/safetensors.hpp"
#include "model/schemes.hpp"

namespace opsmith::model {

// Its tensors have the types and shapes that its scheme calls for.
struct PackedMatrix {
  Scheme scheme;
  int64_t rows = 0;  // outputs
  int64_t columns = 0;
  const StoredTensor* codes = nullptr;
  const StoredTensor* scales = nullptr;
  const StoredTensor* zero_points = nullptr;    // optional
  const StoredTensor* group_indices = nullptr;  // optional
  std::vector<const StoredTensor*> tensors;     // those four, and any that were only checked
  // Empty, unless a group's inputs are scattered. Then it lists the inputs group by group.
  std::vector<int32_t> input_order;

  int64_t row_blocks() const { return (rows + scheme.block_rows - 1) / scheme.block_rows; }
  int64_t column_blocks() const { return (columns + scheme.block_columns - 1) / scheme.block_columns; }
  int64_t words_of(int64_t count) const { return (count * scheme.bits + 31) / 32; }

  // The same as the op's quantized_matrix takes it.
  const char* format() const;
  int64_t group_size() const;
  int64_t groups() const { return (columns + group_size() - 1) / group_size(); }
  int64_t row_bytes() const { return (columns * scheme.bits + 7) / 8; }
};

// The tensor that holds the codes of the module `name`, or null if it has none.
const StoredTensor* codes_of(const StoredTensors& tensors, const std::string& name);

// A module has the scheme that its tensors fit. So the config's patterns of module names, which are regular expressions
// in Python's dialect, are never run. Throws Error, naming a tensor, unless just one fits. There is at least one
// scheme.
PackedMatrix find_packed_matrix(const StoredTensors& tensors, const std::vector<Scheme>& schemes,
                                const std::string& name, int64_t rows, int64_t columns);

}  // namespace opsmith::model
