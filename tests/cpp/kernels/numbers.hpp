// Binary floating-point formats from their definition, in double, sharing nothing with the ops' bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace opsmith::kernels {

// For finite values only.
struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;

  int bits() const { return 1 + exponent_bits + mantissa_bits; }
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  int exponent_of(double value) const { return std::max(std::ilogb(value), least_exponent()); }
  double last_place(double value) const { return std::ldexp(1, exponent_of(value) - mantissa_bits); }

  // Ties go to even.
  double nearest(double value) const { return std::nearbyint(value / last_place(value)) * last_place(value); }

  double value_of(uint32_t code) const {
    const uint32_t one = 1U << mantissa_bits;
    const auto field = static_cast<int>(code / one % (1U << exponent_bits));
    const uint32_t places = code % one + (field > 0 ? one : 0);
    const double magnitude = std::ldexp(places, least_exponent() + std::max(field - 1, 0) - mantissa_bits);
    return code >> (bits() - 1) != 0 ? -magnitude : magnitude;
  }

  uint32_t code_of(double value) const {
    const auto places = static_cast<uint32_t>(std::nearbyint(std::abs(value) / last_place(value)));
    const auto binades = static_cast<uint32_t>(exponent_of(value) - least_exponent());
    return (std::signbit(value) ? 1U << (bits() - 1) : 0) + (binades << mantissa_bits) + places;
  }
};

// The bytes are a little-endian stream of bits.
inline uint32_t bits_at(const std::vector<double>& bytes, size_t first, int bits) {
  uint32_t code = 0;
  for (size_t bit = first + bits; bit-- > first;)
    code = code * 2 + (static_cast<uint32_t>(bytes[bit / 8]) >> bit % 8 & 1);
  return code;
}

inline double with_sign(uint32_t code, int bits) { return code >> (bits - 1) != 0 ? code - std::ldexp(1, bits) : code; }

}  // namespace opsmith::kernels
