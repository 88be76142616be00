// Products on tensor cores. A float32 input is split into its leading bits and a remainder, two 16-bit numbers that
// keep nearly all of its precision.
#pragma once

#include "common/packets.cuh"

namespace opsmith::inference {

template <class Operand>
__device__ __forceinline__ uint32_t pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<Operand, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to<Operand>(low).bits | uint32_t{round_to<Operand>(high).bits} << 16;
#endif
}

// A power of two that brings the largest of some inputs just under float16's limit, so that none overflows or fades.
struct Headroom {
  float scale = 1;
  float unscale = 1;

  __device__ __forceinline__ static Headroom for_magnitude(float largest) {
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

// c += a b, for 16 by 16 times 16 by 8.
template <class Operand>
__device__ __forceinline__ void multiply_add(float4& c, const uint4& a, uint32_t b0, uint32_t b1) {
#define OPSMITH_MMA_16(TYPE)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
#define OPSMITH_MMA_8(A0, A1, B)                                                                             \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                                           \
      : "r"(A0), "r"(A1), "r"(B))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Operand, Float16>) {
    OPSMITH_MMA_16("f16");
  } else {
    OPSMITH_MMA_16("bf16");
  }
#else
  // Only float16 gets here: see has_tensor_cores_for.
  OPSMITH_MMA_8(a.x, a.y, b0);
  OPSMITH_MMA_8(a.z, a.w, b1);
#endif
#undef OPSMITH_MMA_16
#undef OPSMITH_MMA_8
}

}  // namespace opsmith::inference
