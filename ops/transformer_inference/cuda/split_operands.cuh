// Products on tensor cores. A float32 input is split into its leading bits and a remainder, two 16-bit numbers that
// keep nearly all of its precision.
#pragma once

#include "common/mma.cuh"
#include "common/packets.cuh"

namespace opsmith::inference {

// A power of two that brings the largest of some inputs just under float16's limit, so that none overflows or fades.
struct Float16Range {
  float scale = 1;
  float unscale = 1;

  __device__ __forceinline__ static Float16Range for_magnitude(float largest) {
    const int exponent = max(__float_as_int(largest) >> 23, 15) - 14;
    return {__int_as_float((254 - exponent) << 23), __int_as_float(exponent << 23)};
  }
};

// Four inputs in pairs: leading bits, remainders, leading bits, remainders.
template <class Operand>
__device__ __forceinline__ uint4 split(const Quad& x, float scale) {
  constexpr uint32_t kLeadingBits = std::is_same_v<Operand, Float16> ? 0xffffe000U : 0xffff0000U;
  float leading[4];
  float rest[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const float scaled = x.at[index] * scale;
    leading[index] = __uint_as_float(__float_as_uint(scaled) & kLeadingBits);
    rest[index] = scaled - leading[index];
  }
  return {pack<Operand>(leading[0], leading[1]), pack<Operand>(rest[0], rest[1]), pack<Operand>(leading[2], leading[3]),
          pack<Operand>(rest[2], rest[3])};
}

}  // namespace opsmith::inference
