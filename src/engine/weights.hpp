// Brings a checkpoint's tensors to a device, in the form that each is to have there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/loader.hpp"
#include "model/safetensors.hpp"
#include "runtime/memory.hpp"

namespace opsmith::engine {

// Symmetric, with a float32 scale for each group of a row.
struct Quantization {
  static constexpr int64_t kGroupSize = 128;

  const char* format;
  const char* op;  // that encodes it
  int64_t bits;
};

// A matrix, [rows, columns], or a vector as one row.
struct Weight {
  const model::StoredTensor* source = nullptr;
  bool is_transposed = false;                  // the source is [columns, rows]
  Type type = Type::kFloat32;                  // of its floats, or of those that are quantized
  const Quantization* quantization = nullptr;  // null for floats

  // Where it lies, row-major.
  std::byte* data = nullptr;
  std::byte* scales = nullptr;

  int64_t rows() const { return source->shape.size() == 1 ? 1 : source->shape[is_transposed ? 1 : 0]; }
  int64_t columns() const { return is_transposed ? source->shape.front() : source->shape.back(); }
  int64_t groups() const { return (columns() + Quantization::kGroupSize - 1) / Quantization::kGroupSize; }
  int64_t row_bytes() const {
    return quantization != nullptr ? (columns() * quantization->bits + 7) / 8 : columns() * size_of(type);
  }
};

// Sets where each weight lies, and returns that memory. They are read, converted and quantized a piece at a time, in
// the order given, so that the model is never held twice. Throws Error for a value that cannot be converted, or a file
// that changes meanwhile.
runtime::Buffer load_weights(std::vector<Weight>& weights, OpsmithDevice device, const OpProvider& provide,
                             runtime::Allocator& allocator, const runtime::Resources& resources,
                             const LoadProgress& progress);

}  // namespace opsmith::engine
