// Integer codes: signed about zero, unsigned from an offset, or signed about a zero point.
#pragma once

#include "common/quant/scaling.hpp"

namespace opsmith::quant {

struct IntegerScheme {
  int width;
  bool has_offset;
  float* scales;
  float* offsets;
  // With zero points, a code's top bit: flipping it makes codes and zero points unsigned, and then a group has the
  // offset -zero point * scale, which is exact. These codecs only decode them.
  uint32_t sign_bit = 0;

  int bits() const { return width; }
};

template <int Bits, bool HasOffset>
struct IntegerCodec : IntegerScheme {
  static constexpr int kBits = Bits;
  static constexpr bool kHasOffset = HasOffset;
  static constexpr bool kAlignedCodes = true;
  static constexpr bool kSignApart = false;

  using Stored = Scaling;

  OPSMITH_INLINE Scaling choose(const Extremes& extremes, int64_t group, bool store) const {
    Scaling scaling{not_a_number()};
    if (extremes.finite()) {
      const float offset = HasOffset ? extremes.least() : 0.0F;
      const float range = extremes.greatest() - offset;
      const float scale = range < infinity() ? range / kLargest : extremes.greatest() / kLargest - offset / kLargest;
      scaling = {without_overflow(scale, kLargest, offset), offset};
    }
    if (store) scales[group] = scaling.scale;
    if (store && HasOffset) offsets[group] = scaling.offset;
    return scaling;
  }

  OPSMITH_INLINE Scaling load(int64_t group) const {
    if (!HasOffset || sign_bit == 0) return {scales[group], HasOffset ? offsets[group] : 0.0F};
    const uint32_t word = bits_of(scales[group]);
    const float scale = float_of(word & ~kMask);
    return {scale, -scale * static_cast<float>((word & kMask) ^ sign_bit)};
  }
  OPSMITH_INLINE Stored fetch(int64_t group) const { return load(group); }
  OPSMITH_INLINE static Scaling scaling_of(Stored stored) { return stored; }

  // Nothing lies below an offset.
  template <class Number>
  OPSMITH_INLINE static Number saturate(Number scaled) {
    return smaller(HasOffset ? scaled : larger(scaled, -kLargest), kLargest);
  }

  // In a float of this size the last place is 1, so the sum rounds, and its low bits are the two's complement.
  template <class Number>
  OPSMITH_INLINE static auto round(Number scaled) {
    return bits_of(scaled + 0x1.8p23F);
  }
  template <class Number>
  OPSMITH_INLINE static auto encode(Number scaled) {
    return round(saturate(scaled)) & kMask;
  }

  template <class Number, class Word>
  OPSMITH_INLINE static Word encode(Number scaled, Word random) {
    return (as_unsigned(to_integer(saturate(scaled) * 0x1p23F)) + (random >> 9)) >> 23 & kMask;
  }

  // The same trick in reverse, since a GPU converts integers at a fraction of the rate at which it adds.
  template <class Word>
  OPSMITH_INLINE auto decode(Word code, Scaling scaling) const {
    constexpr uint32_t kZero = 0x4b000000U + (HasOffset ? 0 : 1U << (Bits - 1));
    const auto value = float_of((code & kMask) ^ (HasOffset ? kZero | sign_bit : kZero)) - float_of(kZero);
    return HasOffset ? fmaf(value, scaling.scale, scaling.offset) : value * scaling.scale;
  }

 private:
  static constexpr uint32_t kMask = (1U << Bits) - 1;
  static constexpr float kLargest = HasOffset ? kMask : kMask >> 1;
};

template <class Body>
void with_codec(const IntegerScheme& scheme, Body body) {
  if (scheme.has_offset)
    return scheme.width == 8 ? body(IntegerCodec<8, true>{scheme}) : body(IntegerCodec<4, true>{scheme});
  return scheme.width == 8 ? body(IntegerCodec<8, false>{scheme}) : body(IntegerCodec<4, false>{scheme});
}

}  // namespace opsmith::quant
