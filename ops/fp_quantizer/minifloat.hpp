// A small floating-point format, from the widths of its fields and its largest value. No branch depends on the value,
// so it serves one number or a vector of them (see lanes.hpp).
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
  template <bool HasZero, class Number>
  OPSMITH_INLINE auto round(Number value) const {
    const Number magnitude = smaller(fabsf(value), largest);
    const Number normal = larger(magnitude, power_of_two(least_exponent));
    const auto magic = (bits_of(normal) >> 23) * magic_step + magic_base;
    // DeepSpeed's ties go away from zero.
    const Number addend = HasZero ? magnitude : float_of(bits_of(normal) | 1U);
    return bits_of(addend + float_of(magic));
  }

  template <int Bits, bool HasZero, class Number>
  OPSMITH_INLINE auto encode(Number value) const {
    return with_sign<Bits>(round<HasZero>(value), value);
  }

  template <int Bits, bool HasZero, class Number, class Word>
  OPSMITH_INLINE Word encode(Number value, Word random) const {
    const Number magnitude = smaller(fabsf(value), largest);
    const Number normal = larger(magnitude, power_of_two(least_exponent));
    const Word exponent = bits_of(normal) >> 23;
    // In units of the last place, with 23 bits of fraction.
    const Word places = as_unsigned(to_integer((HasZero ? magnitude : normal) *
                                               float_of((as_unsigned(254 + 23 + mantissa_bits) - exponent) << 23)));
    return with_sign<Bits>(((places + (random >> 9)) >> 23) + ((exponent - as_unsigned(rebias + 1)) << mantissa_bits),
                           value);
  }

  template <int Bits, bool HasZero, class Word>
  OPSMITH_INLINE auto decode(Word code) const {
    return decode_from_top<Bits, HasZero>(code << (32 - Bits));
  }

  template <int Bits, bool HasZero, class Word>
  OPSMITH_INLINE auto decode_from_top(Word code) const {
    const auto value = decode_number<HasZero>(code);
    if constexpr (Bits != 8 || !HasZero) return value;
    // FP8 has codes past its largest value: E5M2's infinity, and NaN.
    const decltype(value) infinite = infinity(), no_number = not_a_number();
    return where(fabsf(value) <= largest, value, value * where(is_equal(fabsf(value), 0x1p16F), infinite, no_number));
  }

  // The code is in the top bits, and is taken for a number.
  template <bool HasZero, class Word>
  OPSMITH_INLINE auto decode_number(Word code) const {
    const Word spread = as_unsigned(as_signed(code) >> spread_shift) & spread_mask;
    const uint32_t bias = as_unsigned(rebias << 23);
    if constexpr (!HasZero) return float_of(spread + bias);
#ifdef __CUDA_ARCH__
    return float_of(spread) * power_of_two(127 + rebias);
#else
    constexpr uint32_t kSign = 1U << 31;
    // The product above would be slow for a subnormal, and zero if the program has asked to flush them.
    const Word subnormal = as_unsigned((as_signed(spread & ~kSign) - (1 << 23)) >> 31);
    const auto magnitude = float_of((spread & ~kSign) + bias + (subnormal & 1U << 23)) -
                           float_of(subnormal & as_unsigned(least_exponent << 23));
    return float_of(bits_of(magnitude) | (spread & kSign));
#endif
  }

 private:
  template <int Bits, class Word, class Number>
  OPSMITH_INLINE static Word with_sign(Word code, Number value) {
    constexpr uint32_t kSign = 1U << (Bits - 1);
    return (code & (kSign - 1)) | (bits_of(value) >> (32 - Bits) & kSign);
  }
};

constexpr OPSMITH_INLINE Minifloat e4m3() { return {4, 3, 448}; }

}  // namespace opsmith::quant
