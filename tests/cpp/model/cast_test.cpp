#include "model/cast.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace opsmith::model {
namespace {

template <class To, class From>
std::optional<To> cast_one(From value, Type from, Type to) {
  To result{};
  const bool fits =
      cast(reinterpret_cast<const std::byte*>(&value), from, reinterpret_cast<std::byte*>(&result), to, 1);
  return fits ? std::optional(result) : std::nullopt;
}

// Every positive code, its negative, and the floats around the midpoint between it and the next.
void check_every_code(Type type, int mantissa_bits, int bias) {
  const auto value_of = [&](int code) {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code % (1 << mantissa_bits) + (exponent == 0 ? 0 : 1 << mantissa_bits);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  const auto widened = [&](int code) { return cast_one<float>(static_cast<uint16_t>(code), type, Type::kFloat32); };
  const int infinity = (2 * bias + 1) << mantissa_bits;
  const auto narrowed = [&](float value) { return cast_one<uint16_t>(value, Type::kFloat32, type).value_or(0xffff); };
  const auto finite = [&](int code) { return code == infinity ? 0xffff : code; };
  for (int code = 0; code < infinity; ++code) {
    const auto value = static_cast<float>(value_of(code));
    const auto middle = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    ASSERT_TRUE(widened(code) == value && widened(code | 0x8000) == -value) << code;
    ASSERT_TRUE(narrowed(value) == code && narrowed(-value) == (code | 0x8000)) << code;
    ASSERT_EQ(narrowed(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(narrowed(middle), finite(code + code % 2));
    ASSERT_EQ(narrowed(std::nextafter(middle, std::numeric_limits<float>::infinity())), finite(code + 1));
  }
  EXPECT_FALSE(widened(infinity) || widened(infinity + 1));
  EXPECT_EQ(narrowed(std::numeric_limits<float>::quiet_NaN()), 0xffff);
}

TEST(Cast, RoundsFloat16ToNearestEven) { check_every_code(Type::kFloat16, 10, 15); }
TEST(Cast, RoundsBfloat16ToNearestEven) { check_every_code(Type::kBfloat16, 7, 127); }

}  // namespace
}  // namespace opsmith::model
