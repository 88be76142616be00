#include "check/element.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

namespace opsmith::check {
namespace {

const ElementType& float32 = kElementTypes[0];
const ElementType& float16 = kElementTypes[1];
const ElementType& bfloat16 = kElementTypes[2];
const ElementType& float64 = kElementTypes[3];

TEST(Element, RoundsAsTheProcessorDoes) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 20000; ++trial) {
    const double value = std::ldexp(static_cast<double>(static_cast<int64_t>(random())), trial % 300 - 230);
    ASSERT_EQ(float_bits(float32, value), std::bit_cast<uint32_t>(static_cast<float>(value))) << value;
    ASSERT_EQ(float_value(float32, float_bits(float32, value)), static_cast<float>(value));
    ASSERT_EQ(float_bits(float64, value), std::bit_cast<uint64_t>(value));
  }
}

TEST(Element, KnowsTheSixteenBitFormats) {
  EXPECT_EQ(float_bits(float16, 1), 0x3c00U);
  EXPECT_EQ(float_bits(float16, -0.0), 0x8000U);
  EXPECT_EQ(float_bits(float16, 2049), 0x6800U);
  EXPECT_EQ(float_bits(float16, 65519), 0x7bffU);
  EXPECT_EQ(float_bits(float16, 65520), 0x7c00U);
  EXPECT_EQ(float_value(float16, 1), std::ldexp(1, -24));
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    ASSERT_TRUE(is_close(float_value(bfloat16, bits), std::bit_cast<float>(bits << 16), 0)) << bits;
  }
}

}  // namespace
}  // namespace opsmith::check
