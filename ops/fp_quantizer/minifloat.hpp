// A small floating-point format, from the widths of its fields and its largest value. No branch depends on the value,
// so the CPU's loops vectorise.
#pragma once

#include <cstdint>

#include "common/quant/scaling.hpp"

namespace opsmith::quant {

// Without a zero, as DeepSpeed has it, the lowest exponent is one more of normal numbers.
struct Minifloat {
  int exponent_bits;
  int mantissa_bits;
  float largest;
  bool has_zero = true;

  int rebias = 127 - ((1 << (exponent_bits - 1)) - 1);  // from the format's exponents to a float's
  int least_exponent = rebias + (has_zero ? 1 : 0);     // of its normal numbers, as a float has it

  // See `round`.
  uint32_t magic_step = (1U << 23) + (1U << mantissa_bits);
  uint32_t magic_base = ((23U - mantissa_bits) << 23) + (1U << 16) - ((rebias + 1U) << mantissa_bits);

  // They move a code's fields to where a float has them.
  int spread_shift = 8 - exponent_bits;
  uint32_t spread_mask = 1U << 31 | ((1U << (exponent_bits + mantissa_bits)) - 1) << (23 - mantissa_bits);

  constexpr OPSMITH_INLINE int bits() const { return 1 + exponent_bits + mantissa_bits; }

  OPSMITH_INLINE static float power_of_two(int exponent_field) { return reinterpret_bits<float>(exponent_field << 23); }

  // Adding a number whose last place is the format's makes the processor round, and leaves the mantissa in the low
  // bits. The number's own low bits are the exponent's share of the code.
  template <bool HasZero>
  OPSMITH_INLINE uint32_t round(float value) const {
    const float magnitude = smaller(fabsf(value), largest);
    const float normal = larger(magnitude, power_of_two(least_exponent));
    const uint32_t magic = (reinterpret_bits<uint32_t>(normal) >> 23) * magic_step + magic_base;
    // DeepSpeed's ties go away from zero.
    const float addend = HasZero ? magnitude : reinterpret_bits<float>(reinterpret_bits<uint32_t>(normal) | 1U);
    return reinterpret_bits<uint32_t>(addend + reinterpret_bits<float>(magic));
  }

  template <int Bits, bool HasZero>
  OPSMITH_INLINE uint32_t encode(float value) const {
    return with_sign<Bits>(round<HasZero>(value), value);
  }

  template <int Bits, bool HasZero>
  OPSMITH_INLINE uint32_t encode(float value, uint32_t random) const {
    const float magnitude = smaller(fabsf(value), largest);
    const float normal = larger(magnitude, power_of_two(least_exponent));
    const auto exponent = static_cast<int>(reinterpret_bits<uint32_t>(normal) >> 23);
    // In units of the last place, with 23 bits of fraction.
    const auto places =
        static_cast<int32_t>((HasZero ? magnitude : normal) * power_of_two(254 + 23 + mantissa_bits - exponent));
    return with_sign<Bits>(
        ((static_cast<uint32_t>(places) + (random >> 9)) >> 23) + ((exponent - rebias - 1) << mantissa_bits), value);
  }

  template <int Bits, bool HasZero>
  OPSMITH_INLINE float decode(uint32_t code) const {
    return decode_from_top<Bits, HasZero>(code << (32 - Bits));
  }

  template <int Bits, bool HasZero>
  OPSMITH_INLINE float decode_from_top(uint32_t code) const {
    const float value = decode_number<HasZero>(code);
    if constexpr (Bits != 8 || !HasZero) return value;
    // FP8 has codes past its largest value: E5M2's infinity, and NaN.
    return fabsf(value) <= largest ? value : value * (fabsf(value) == 0x1p16F ? infinity() : not_a_number());
  }

  // The code is in the top bits, and is taken for a number.
  template <bool HasZero>
  OPSMITH_INLINE float decode_number(uint32_t code) const {
    const uint32_t spread = static_cast<uint32_t>(static_cast<int32_t>(code) >> spread_shift) & spread_mask;
    if constexpr (!HasZero) return reinterpret_bits<float>(spread + (rebias << 23));
#ifdef __CUDA_ARCH__
    return reinterpret_bits<float>(spread) * power_of_two(127 + rebias);
#else
    constexpr uint32_t kSign = 1U << 31;
    // The product above would be slow for a subnormal, and zero if the program has asked to flush them.
    const uint32_t subnormal = (spread & ~kSign) < 1U << 23 ? ~0U : 0U;
    const float magnitude = reinterpret_bits<float>((spread & ~kSign) + (rebias << 23) + (subnormal & 1U << 23)) -
                            reinterpret_bits<float>(subnormal & least_exponent << 23);
    return reinterpret_bits<float>(reinterpret_bits<uint32_t>(magnitude) | (spread & kSign));
#endif
  }

 private:
  template <int Bits>
  OPSMITH_INLINE static uint32_t with_sign(uint32_t code, float value) {
    constexpr uint32_t kSign = 1U << (Bits - 1);
    return (code & (kSign - 1)) | (reinterpret_bits<uint32_t>(value) >> (32 - Bits) & kSign);
  }
};

constexpr OPSMITH_INLINE Minifloat e4m3() { return {4, 3, 448}; }

}  // namespace opsmith::quant
