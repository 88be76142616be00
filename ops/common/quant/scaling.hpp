// A group's extremes, the scale that comes of them, and division by it.
//
// The loops and kernels in this folder serve any Codec, which has:
//   kBits; kHasOffset if it is asymmetric; kAlignedCodes unless its rows of codes are only ever aligned to a word
//   Scaling choose(Extremes, int64_t group, bool store), and Scaling load(int64_t group)
//   the two halves of `load`, so that a kernel need not wait in between: Stored fetch(group) and scaling_of(Stored)
//   uint32_t encode(float scaled), and the same with random bits
//   uint32_t round(float scaled): a cheaper `encode`, with anything above the code and, if kSignApart, for its sign
//   float saturate(float scaled), which `round` needs first if the value may be half a step or more out of range
//   float decode(uint32_t code, Scaling), which ignores the bits above the code
// `encode` and `decode` also take the vectors of simd_lanes.hpp.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "common/lanes.hpp"

namespace opsmith::quant {

inline constexpr int32_t kInfinityBits = 0x7f800000;

OPSMITH_INLINE float infinity() { return reinterpret_bits<float>(kInfinityBits); }
OPSMITH_INLINE float not_a_number() { return reinterpret_bits<float>(0x7fc00000); }

// Kept as integers that order as the floats do. Their reductions vectorise, and a NaN lies beyond an infinity, so it
// cannot go unseen.
struct Extremes {
  int32_t low = std::numeric_limits<int32_t>::max();
  int32_t high = std::numeric_limits<int32_t>::min();  // without an offset, the largest magnitude

  // Its own inverse.
  template <class Integer>
  OPSMITH_INLINE static Integer ordered(Integer bits) {
    return bits ^ (bits >> 31 & 0x7fffffff);
  }

  template <bool Signed, class Number>
  OPSMITH_INLINE static auto key_of(Number value) {
    const auto bits = as_signed(bits_of(value));
    return Signed ? ordered(bits) : bits & 0x7fffffff;
  }

  template <bool Low>
  OPSMITH_INLINE void add_key(int32_t key) {
    if (Low) low = key < low ? key : low;
    high = key > high ? key : high;
  }

  template <bool Signed>
  OPSMITH_INLINE void add(float value) {
    add_key<Signed>(key_of<Signed>(value));
  }

  OPSMITH_INLINE bool finite() const { return high < kInfinityBits && low > ordered(kInfinityBits | ~0x7fffffff); }
  OPSMITH_INLINE float least() const { return reinterpret_bits<float>(ordered(low)); }
  OPSMITH_INLINE float greatest() const { return reinterpret_bits<float>(ordered(high)); }
};

struct Scaling {
  float scale;
  float offset = 0;
};

// `scale`, or the float below it if `largest` steps of it from `offset` would overflow.
OPSMITH_INLINE float without_overflow(float scale, float largest, float offset = 0) {
  return fmaf(largest, scale, offset) < infinity() ? scale
                                                   : reinterpret_bits<float>(reinterpret_bits<uint32_t>(scale) - 1);
}

template <bool HasOffset>
struct Divisor {
  float by;
  float shrink = 1;
  float offset = 0;

  OPSMITH_INLINE explicit Divisor(const Scaling& scaling) : by(scaling.scale == 0 ? infinity() : scaling.scale) {
    if constexpr (HasOffset) {
      // The distance between two floats need not be a float, but half of it is.
      shrink = by > 0x1p100F ? 0.5F : 1.0F;
      by *= shrink;
      offset = scaling.offset * shrink;
    }
  }

  // The group holds a NaN or an infinity, and its codes are zero.
  OPSMITH_INLINE bool spoilt() const { return !(by > 0); }

  template <class Number>
  OPSMITH_INLINE Number numerator(Number value) const {
    return HasOffset ? value * shrink - offset : value;
  }
  template <class Number>
  OPSMITH_INLINE Number operator()(Number value) const {
    return numerator(value) / by;
  }
};

}  // namespace opsmith::quant
