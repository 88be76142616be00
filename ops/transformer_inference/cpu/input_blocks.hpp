// Quantizes a product's inputs to int8, a block of one token's columns at a time. For kernels.cpp only.
//
// A block's scale is its largest magnitude over 127, so an outlier would round its neighbours away. A block with one is
// therefore refined: what the rounding left over is quantized too, as a second block that meets the same weights.
#pragma once

#include "cpu/integer_dots.hpp"
#include "cpu/packing.hpp"

#ifdef OPSMITH_HAS_LANES

namespace opsmith::OPSMITH_ISA {

using inference::kMaxBlockColumns;

// An outlier is more than this many times its block's mean magnitude. Normal noise has none. Finer weights get finer
// inputs. With no refining, GPT-2's head alone would add 3% to its perplexity.
OPSMITH_INLINE float outlier_ratio(Coding coding) { return coding == Coding::kInt8 ? 12 : 16; }

// Its values are codes * scale. They add up to code_sum * scale.
struct InputBlock {
  float scale = 0;
  float code_sum = 0;
};

struct Magnitudes {
  float largest;  // NaN beats all numbers
  float total;
};

template <int Count>
OPSMITH_INLINE Magnitudes magnitudes_of(const Vector (&values)[Count]) {
  Words largest = native::splat_word(0);
  Vector totals = splat(0);
  OPSMITH_UNROLL_TILE
  for (const Vector value : values) {
    const Words sizes = native::bit_and(native::as_words(value), native::splat_word(INT32_MAX));
    largest = native::max(largest, sizes);
    totals = add(totals, native::as_floats(sizes));
  }
  return {reinterpret_bits<float>(native::greatest(largest)), sum(totals)};
}

// Makes the values' codes, and leaves each one's rounding error in its place. If one of them is not finite, the scale
// is NaN.
template <int Count>
OPSMITH_INLINE InputBlock round_block(Vector (&values)[Count], float largest, uint8_t* codes) {
  constexpr float kSmallest = 0x1p-119F;  // below it, the scale would not be a normal number
  // Adding this rounds to an integer, and leaves its two's complement in the lowest bits.
  constexpr float kRounder = 0x1.8p23F;
  const bool vanishes = largest < kSmallest;
  const float scale = vanishes ? 0 : largest / 127 + largest * 0;
  const Vector inverse = splat(vanishes ? 0 : 127 / largest);
  Vector sums = splat(0);
  OPSMITH_UNROLL_TILE
  for (int64_t index = 0; index < Count; ++index) {
    const Vector biased = multiply_add(values[index], inverse, splat(kRounder));
    const Vector rounded = add(biased, splat(-kRounder));
    native::store_bytes(codes + index * kLanes, native::as_words(biased));
    values[index] = multiply_add(rounded, splat(-scale), values[index]);
    sums = add(sums, rounded);
  }
  return {scale, sum(sums)};
}

// The refinement's scale is 0 if there is none, and then its codes need not be written.
struct RefinedBlock {
  InputBlock first;
  InputBlock refinement;
};

template <int Columns>
OPSMITH_OUT_OF_LINE RefinedBlock quantize_columns(const float* x, int64_t count, float ratio, uint8_t* codes,
                                                  uint8_t* refinement_codes) {
  uint8_t spare[Columns * sizeof(float)];
  const uint8_t* bytes =
      readable(reinterpret_cast<const uint8_t*>(x), reinterpret_cast<const uint8_t*>(x + count), spare);
  Vector values[Columns / kLanes];
  OPSMITH_UNROLL_TILE
  for (size_t index = 0; index < Columns / kLanes; ++index)
    values[index] = native::as_floats(native::load_words(bytes + index * sizeof(Vector)));
  const Magnitudes sizes = magnitudes_of(values);
  RefinedBlock block{round_block(values, sizes.largest, codes), {}};
  if (sizes.largest * static_cast<float>(smaller(count, Columns)) > ratio * sizes.total)
    block.refinement = round_block(values, magnitudes_of(values).largest, refinement_codes);
  return block;
}

// Zeros stand in for the block's columns from `count` on.
OPSMITH_INLINE RefinedBlock quantize_block(const Linear& linear, const float* x, int64_t count, uint8_t* codes,
                                           uint8_t* refinement_codes) {
  const auto quantize =
      inference::block_columns_of(linear) == kRun ? quantize_columns<kRun> : quantize_columns<kMaxBlockColumns>;
  return quantize(x, count, outlier_ratio(linear.coding), codes, refinement_codes);
}

// A group's word holds its scale and zero point. These take a vector of such words apart.
class GroupWords {
 public:
  OPSMITH_INLINE explicit GroupWords(const Linear& linear)
      : zero_point_mask_(native::splat_word(static_cast<int32_t>(linear.zero_point_mask()))),
        scale_mask_(native::splat_word(static_cast<int32_t>(~linear.zero_point_mask()))),
        half_(1 << (bits_of(linear.coding) - 1)) {}

  OPSMITH_INLINE Vector scales(Words words) const { return native::as_floats(native::bit_and(words, scale_mask_)); }

  // What makes `code + offset` into `code - zero point`.
  OPSMITH_INLINE Vector corrections(Words words, int32_t offset) const {
    const Words unsigned_zeros = native::bit_xor(native::bit_and(words, zero_point_mask_), native::splat_word(half_));
    return native::to_float(native::subtract(native::splat_word(half_ - offset), unsigned_zeros));
  }

 private:
  Words zero_point_mask_;
  Words scale_mask_;
  int32_t half_;
};

}  // namespace opsmith::OPSMITH_ISA

#endif
