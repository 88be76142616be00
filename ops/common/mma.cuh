// The tensor cores' instructions, from sm_75 up: mma.sync and ldmatrix, on float16 or (from sm_80) bfloat16 operands.
#pragma once

#include <cuda_runtime.h>

#include "common/floats.hpp"
#include "common/ptx.cuh"

namespace opsmith {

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

template <class Operand>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Operand, Bfloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    return {widen(Float16{static_cast<uint16_t>(pair)}), widen(Float16{static_cast<uint16_t>(pair >> 16)})};
  }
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
  // sm_75 has no bfloat16 MMA, so callers must send only float16 here.
  OPSMITH_MMA_8(a.x, a.y, b0);
  OPSMITH_MMA_8(a.z, a.w, b1);
#endif
#undef OPSMITH_MMA_16
#undef OPSMITH_MMA_8
}

// ldmatrix: four 8 by 8 matrices of 16-bit elements from shared memory. Lane 8i + r gives the address of row r of
// matrix i. Of each matrix, lane 4g + t gets row g, columns 2t and 2t + 1; if Transposed, those of its transpose.
template <bool Transposed>
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  const uint32_t address = shared_address(row);
  uint4 loaded;
#define OPSMITH_LDMATRIX(OPTION)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" OPTION ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)             \
               : "r"(address)                                                               \
               : "memory")
  if constexpr (Transposed) {
    OPSMITH_LDMATRIX(".trans");
  } else {
    OPSMITH_LDMATRIX("");
  }
#undef OPSMITH_LDMATRIX
  return loaded;
}

// 2^x in one instruction, good to two units in the last place. Subnormal results become zero.
__device__ __forceinline__ float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace opsmith
