// Quicker ways for a GPU to convert eight floating-point codes, with the same results.
#pragma once

#include "common/quant/octets.cuh"
#include "scheme.hpp"

namespace opsmith::quant {

template <int Bits, bool HasZero>
__device__ __forceinline__ Eight decode_each(const FloatCodec<Bits, HasZero>& codec, const Octet<Bits>& octet,
                                             Scaling scaling) {
  Eight eight;
#pragma unroll
  for (int index = 0; index < kOctet; ++index) {
    eight.at[index] = codec.element.template decode_from_top<Bits, HasZero>(octet.get_on_top(index)) * scaling.scale;
  }
  return eight;
}

// From Ada on, one instruction converts two FP8 values. CUDA 12.0 has it for Hopper alone.
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ == 890 && CUDART_VERSION >= 12010)

__device__ __forceinline__ Octet<8> encode_each(const FloatCodec<8, true>& codec, const Eight& scaled) {
  uint16_t pairs[kOctet / 2];
  if (codec.element.exponent_bits == 4) {
#pragma unroll
    for (int at = 0; at < kOctet; at += 2) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[at / 2]) : "f"(scaled.at[at + 1]), "f"(scaled.at[at]));
    }
  } else {
#pragma unroll
    for (int at = 0; at < kOctet; at += 2) {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[at / 2]) : "f"(scaled.at[at + 1]), "f"(scaled.at[at]));
    }
  }
  return {{pairs[0] | uint32_t{pairs[1]} << 16, pairs[2] | uint32_t{pairs[3]} << 16}};
}

__device__ __forceinline__ Eight decode_each(const FloatCodec<8, true>& codec, const Octet<8>& octet, Scaling scaling) {
  Packet<Float16, kOctet> halves;
#pragma unroll
  for (int pair = 0; pair < kOctet / 2; ++pair) {
    const auto codes = static_cast<uint16_t>(octet.get(2 * pair));
    if (codec.element.exponent_bits == 4) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves.words[pair]) : "h"(codes));
    } else {
      asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves.words[pair]) : "h"(codes));
    }
  }
  Eight eight = widened(halves);
#pragma unroll
  for (float& value : eight.at) value *= scaling.scale;
  return eight;
}

#endif

}  // namespace opsmith::quant
