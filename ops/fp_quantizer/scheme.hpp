// Floating-point codes with one of four kinds of scale: all that a back end knows of a format.
#pragma once

#include <cstring>

#include "minifloat.hpp"

namespace opsmith::quant {

enum class ScaleKind {
  kFloat,
  kPowerOfTwo,  // MX: E8M0
  kTwoLevel,    // NVFP4: E4M3, times the tensor's scale
  kPacked       // DeepSpeed: a float among the codes, at any alignment
};

struct FloatScheme {
  Minifloat element;
  ScaleKind kind;
  uint8_t* scales;
  int64_t scale_pitch;  // for kPacked
  const float* tensor_scale;
  // The rest is for encoding.
  bool never_saturate = false;
  float top_binade = 0;  // of the input's type: rounding up from there on could reach its infinity
  float overflow = 0;    // the least value that rounds to that infinity

  int bits() const { return element.bits(); }
};

inline constexpr float kLargestTwoLevel = 448.0F * 6.0F;

template <int Bits, bool HasZero>
struct FloatCodec : FloatScheme {
  static constexpr int kBits = Bits;
  static constexpr bool kHasOffset = false;
  static constexpr bool kAlignedCodes = HasZero;
  static constexpr bool kSignApart = true;

  using Stored = uint32_t;

  OPSMITH_INLINE Scaling choose(const Extremes& extremes, int64_t group, bool store) const {
    const float most = reinterpret_bits<float>(extremes.high);
    const bool finite = extremes.high < kInfinityBits;
    if (!is_byte()) {
      const float scale = finite ? without_overflow(most / element.largest, element.largest) : not_a_number();
      if (store && HasZero) reinterpret_cast<float*>(scales)[group] = scale;
      if (store && !HasZero) memcpy(scales + group * scale_pitch, &scale, sizeof scale);
      return {scale};
    }
    if (is_two_level()) return choose_two_level(most, finite, group, store);
    const Stored code = finite ? e8m0_for(most) : 0xff;
    if (store) scales[group] = static_cast<uint8_t>(code);
    return scaling_of(code);
  }

  OPSMITH_INLINE Stored fetch(int64_t group) const {
    Stored stored = 0;
    if (!HasZero) {
      memcpy(&stored, scales + group * scale_pitch, sizeof stored);
    } else if (is_byte()) {
      stored = scales[group];
    } else {
      stored = reinterpret_bits<Stored>(reinterpret_cast<const float*>(scales)[group]);
    }
    return stored;
  }

  OPSMITH_INLINE Scaling scaling_of(Stored stored) const {
    if (!is_byte()) return {reinterpret_bits<float>(stored)};
    if (is_two_level()) return {e4m3().decode<8, true>(stored) * *tensor_scale};
    // The ends are 2^-127, which is subnormal in a float, and NaN.
    return {reinterpret_bits<float>(stored << 23 | (stored == 0 || stored == 0xff ? 1U << 22 : 0))};
  }

  OPSMITH_INLINE Scaling load(int64_t group) const { return scaling_of(fetch(group)); }
  // Its `round` saturates anyway, since an MX or NVFP4 scale can be too small.
  OPSMITH_INLINE static float saturate(float scaled) { return scaled; }
  OPSMITH_INLINE uint32_t round(float scaled) const { return element.round<HasZero>(scaled); }
  template <class Number>
  OPSMITH_INLINE auto encode(Number scaled) const {
    return element.encode<Bits, HasZero>(scaled);
  }
  template <class Number, class Word>
  OPSMITH_INLINE Word encode(Number scaled, Word random) const {
    return element.encode<Bits, HasZero>(scaled, random);
  }
  template <class Word>
  OPSMITH_INLINE auto decode(Word code, Scaling scaling) const {
    return element.decode<Bits, HasZero>(code) * scaling.scale;
  }

 private:
  // The constants spare each codec the kinds that it never meets.
  OPSMITH_INLINE bool is_byte() const { return HasZero && Bits != 12 && kind != ScaleKind::kFloat; }
  OPSMITH_INLINE bool is_two_level() const { return Bits == 4 && kind == ScaleKind::kTwoLevel; }

  OPSMITH_INLINE Stored e8m0_for(float most) const {
    const auto bits = reinterpret_bits<int32_t>(most);
    const auto largest = reinterpret_bits<int32_t>(element.largest);
    const bool rounds_up = never_saturate && most < top_binade && (bits & 0x7fffff) > (largest & 0x7fffff);
    const int exponent = (bits >> 23) - (largest >> 23) + 127 + (rounds_up ? 1 : 0);
    return exponent < 0 ? 0 : exponent;
  }

  // It runs once for every 16 values, so it leaves out what a scale cannot need: a sign, and codes that are no numbers.
  OPSMITH_INLINE Scaling choose_two_level(float most, bool finite, int64_t group, bool store) const {
    constexpr Stored kLargestCode = 0x7e;
    const float whole = *tensor_scale;
    const float wanted = whole > 0 ? most / element.largest / whole : 0.0F;
    const auto value_of = [](Stored code) { return e4m3().decode_number<true>(code << 24); };
    Stored code = e4m3().round<true>(wanted) & 0x7f;
    if (never_saturate) code += code < kLargestCode && value_of(code) < wanted ? 1 : 0;
    float scale = value_of(code) * whole;
    // One test for all that is rare. It fails for a NaN too.
    if (!(finite && whole >= 0 && element.largest * scale < overflow)) [[unlikely]] {
      const bool valid = finite && whole >= 0 && whole < infinity();
      // A scale that was rounded up must not take the largest code past the input's type.
      code = valid ? code - 1 : 0x7f;
      scale = valid ? value_of(code) * whole : not_a_number();
    }
    if (store) scales[group] = static_cast<uint8_t>(code);
    return {scale};
  }
};

template <bool HasZero, class Body>
void with_width(const FloatScheme& scheme, Body body) {
  switch (scheme.bits()) {
    case 4: return body(FloatCodec<4, HasZero>{scheme});
    case 6: return body(FloatCodec<6, HasZero>{scheme});
    case 8: return body(FloatCodec<8, HasZero>{scheme});
    default: return body(FloatCodec<12, HasZero>{scheme});
  }
}

template <class Body>
void with_codec(const FloatScheme& scheme, Body body) {
  scheme.element.has_zero ? with_width<true>(scheme, body) : with_width<false>(scheme, body);
}

}  // namespace opsmith::quant
