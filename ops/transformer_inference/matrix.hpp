// Weight matrices, as floats or as the quantizers' codes. They point into tensors that the caller keeps alive.
#pragma once

#include <cstdint>

#include "common/floats.hpp"

namespace opsmith::inference {

// A row of codes is a little-endian stream of bits, and each group of its columns has a float32 scale. A weight is
// (code - zero point) * scale.
enum class Coding : int32_t { kFloats, kInt8, kInt4, kFp8, kFp6 };

inline constexpr int kGroupColumns = 128;  // the largest group, and the others divide it

OPSMITH_INLINE constexpr int bits_of(Coding coding) {
  return coding == Coding::kInt4 ? 4 : coding == Coding::kFp6 ? 6 : 8;
}

// The code is in the low bits. E4M3's one NaN, which no quantizer writes, counts as a number.
OPSMITH_INLINE float value_of(Coding coding, uint32_t code) {
  const int spare = 32 - bits_of(coding);
  const auto top = static_cast<int32_t>(code << spare);
  if (coding == Coding::kInt8 || coding == Coding::kInt4) return static_cast<float>(top >> spare);
  // As a float16, a code is the number over a power of two.
  if (coding == Coding::kFp8) return widen(Float16{static_cast<uint16_t>(top >> 17 & 0xbf80)}) * 0x1p8F;
  return widen(Float16{static_cast<uint16_t>(top >> 18 & 0x9f00)}) * 0x1p12F;
}

// x -> weight x + bias. The bias is optional. On the CPU both may start at any byte, on a GPU at any element.
struct Linear {
  Floats weight;  // with codes, only its address counts
  Floats bias;
  int64_t rows = 0;
  int64_t columns = 0;
  Coding coding = Coding::kFloats;
  const float* scales = nullptr;  // [rows, groups]
  bool column_major = false;      // floats only: memory holds [columns, rows], as GPT-2's Conv1D has it
  // Integer codes only. A group's zero point is a code too, and lies in the low bits of its scale, which stand for
  // zeros. So a group is one word, and a scale that came from 16 bits loses nothing.
  bool has_zero_points = false;
  uint8_t group_shift = 7;  // a group has 32, 64 or 128 columns
  // Optional: the input that each column multiplies. No kernel sees one, since jobs_of gathers the inputs instead.
  const int32_t* input_order = nullptr;

  OPSMITH_INLINE bool coded() const { return coding != Coding::kFloats; }
  OPSMITH_INLINE int group_columns() const { return 1 << group_shift; }
  OPSMITH_INLINE int64_t groups() const { return (columns + group_columns() - 1) >> group_shift; }
  OPSMITH_INLINE uint32_t zero_point_mask() const { return has_zero_points ? (1U << bits_of(coding)) - 1 : 0U; }
  OPSMITH_INLINE int64_t bits() const { return coded() ? bits_of(coding) : 8 * size_of(weight.type); }
  OPSMITH_INLINE int64_t row_bytes() const { return ceil_div<int64_t>(columns * bits(), 8); }

  OPSMITH_INLINE bool stored_as(const Linear& other) const {
    return coding == other.coding && weight.type == other.weight.type && has_zero_points == other.has_zero_points &&
           group_shift == other.group_shift;
  }

  // One coded weight, for where a kernel's whole vectors do not reach.
  OPSMITH_INLINE float decoded(int64_t row, int64_t column) const {
    const int64_t bit = column * bits_of(coding);
    const uint8_t* bytes = weight.as<uint8_t>() + row * row_bytes() + bit / 8;
    const uint32_t next = bit % 8 + bits_of(coding) > 8 ? bytes[1] : 0U;
    const auto group = reinterpret_bits<uint32_t>(scales[row * groups() + (column >> group_shift)]);
    return (value_of(coding, (bytes[0] | next << 8) >> bit % 8) - value_of(coding, group & zero_point_mask())) *
           reinterpret_bits<float>(group & ~zero_point_mask());
  }

  // One weight, however it is stored.
  OPSMITH_INLINE float at(int64_t row, int64_t column) const {
    return coded() ? decoded(row, column) : weight.get(column_major ? column * rows + row : row * columns + column);
  }
};

// Matrices that take one input. Their outputs follow one another, unless they are `gated`: then there are two of one
// shape, and the first one's activated output multiplies the second's. Those of a job are alike.
struct Matrices {
  static constexpr int kMaxParts = 3;

  Linear parts[kMaxParts];
  int32_t count = 1;
  bool gated = false;

  static Matrices only(const Linear& linear) {
    Matrices matrices;
    matrices.parts[0] = linear;
    return matrices;
  }

  // Whether one product can take them all.
  bool are_alike() const {
    for (int index = 1; index < count; ++index) {
      if (!parts[index].stored_as(parts[0]) || parts[index].input_order != parts[0].input_order) return false;
    }
    return true;
  }

  OPSMITH_INLINE int64_t columns() const { return parts[0].columns; }
  OPSMITH_INLINE int64_t outputs() const { return parts[0].rows + (gated ? 0 : parts[1].rows + parts[2].rows); }
};

// From one expert's matrix to the next one's, in bytes.
struct ExpertStrides {
  int64_t weight = 0;
  int64_t scales = 0;
  int64_t bias = 0;
  // Floats only, and in place of `weight`: [experts] on the device, from the first expert's weights to each one's.
  // On a GPU they are multiples of 16. It serves a model whose experts are tensors of their own.
  const int64_t* weight_offsets = nullptr;
};

// The same Matrices for every expert. They are alike, of one layout, and have no input order.
struct ExpertMatrices {
  Matrices first;
  ExpertStrides strides[2];  // of one matrix, or of a gate and the matrix that it multiplies
  int32_t experts = 0;

  OPSMITH_INLINE Linear of(int32_t expert, int part) const {
    const ExpertStrides& apart = strides[part];
    Linear linear = first.parts[part];
    linear.weight.data = linear.weight.as<char>() +
                         (apart.weight_offsets == nullptr ? expert * apart.weight : apart.weight_offsets[expert]);
    if (linear.bias) linear.bias.data = linear.bias.as<char>() + expert * apart.bias;
    if (linear.coded()) linear.scales += expert * apart.scales / static_cast<int64_t>(sizeof(float));
    return linear;
  }
};

}  // namespace opsmith::inference
