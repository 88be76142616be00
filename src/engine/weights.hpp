// Brings a checkpoint's tensors to a device, in the form that each is to have there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "engine/loader.hpp"
#include "model/safetensors.hpp"
#include "runtime/memory.hpp"

namespace opsmith::engine {

// Codes as the op's quantized_matrix takes them, with a float32 word for each group of a row.
struct Quantization {
  const char* format;
  int64_t bits;
  int64_t group_size = 128;
};

// A matrix that a checkpoint holds as codes already, or the order of its inputs.
struct GivenCodes {
  int64_t rows = 0;
  int64_t columns = 0;
  // Fills the whole matrix's codes and scales, in host memory.
  std::function<void(std::byte* codes, std::byte* scales)> read;
};

// A matrix, [rows, columns], or a vector as one row.
struct Weight {
  const model::StoredTensor* source = nullptr;
  bool is_transposed = false;                        // the source is [columns, rows]
  Type type = Type::kFloat32;                        // of its floats, or of those that are quantized
  std::optional<Quantization> quantization{};        // none for floats
  std::optional<GivenCodes> given{};                 // with these, `source` only stands for its file and its size
  const model::StoredTensor* input_order = nullptr;  // optional: the source of the weight that lists it

  // It lies right after the weight before it, which has its shape and format, and so do its scales.
  bool is_stacked = false;

  // Where it lies, row-major.
  std::byte* data = nullptr;
  std::byte* scales = nullptr;

  int64_t rows() const {
    if (given) return given->rows;
    return source->shape.size() == 1 ? 1 : source->shape[is_transposed ? 1 : 0];
  }
  int64_t columns() const {
    if (given) return given->columns;
    return is_transposed ? source->shape.front() : source->shape.back();
  }
  int64_t groups() const { return (columns() + quantization->group_size - 1) / quantization->group_size; }
  int64_t row_bytes() const {
    return quantization ? (columns() * quantization->bits + 7) / 8 : columns() * size_of(type);
  }
  int64_t bytes() const { return rows() * row_bytes(); }
  int64_t scale_bytes() const { return quantization ? rows() * groups() * int64_t{sizeof(float)} : 0; }
};

// Sets where each weight lies, and returns that memory. They are read, converted and quantized a piece at a time, in
// the order given, so that the model is never held twice. Throws Error for a value that cannot be converted, or a file
// that changes meanwhile.
runtime::Buffer load_weights(std::vector<Weight>& weights, OpsmithDevice device, const OpProvider& provide,
                             runtime::Allocator& allocator, const runtime::Resources& resources,
                             const LoadProgress& progress);

}  // namespace opsmith::engine
