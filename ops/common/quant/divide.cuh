// A group's extremes and quotients, bit for bit as the CPU has them, in as few instructions as will do.
#pragma once

#include "common/quant/octets.cuh"
#include "common/warp.cuh"

namespace opsmith::quant {

template <bool Signed, int Count>
__device__ __forceinline__ void add_extremes(Extremes& extremes, const Eight (&values)[Count]) {
#if __CUDA_ARCH__ >= 800
  // These keep a NaN, and take a magnitude at no cost.
  float low = values[0].at[0];
  float high = Signed ? low : fabsf(low);
#pragma unroll
  for (int index = 1; index < Count * kOctet; ++index) {
    const float value = values[index / kOctet].at[index % kOctet];
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(high) : "f"(Signed ? value : fabsf(value)));
    if (Signed) asm("min.NaN.f32 %0, %0, %1;" : "+f"(low) : "f"(value));
  }
  extremes.add<Signed>(high);
  if (Signed) extremes.add<Signed>(low);
#else
#pragma unroll
  for (int index = 0; index < Count * kOctet; ++index) extremes.add<Signed>(values[index / kOctet].at[index % kOctet]);
#endif
}

// 16-bit values are compared two at a time, as they lie.
template <bool Signed, class Element, int Count>
__device__ __forceinline__ void add_extremes(Extremes& extremes,
                                             [[maybe_unused]] const Packet<Element, kOctet> (&packets)[Count],
                                             const Eight (&values)[Count]) {
#if __CUDA_ARCH__ >= 860
  if constexpr (!std::is_same_v<Element, float>) {
    Packet<Element, 2> low{{packets[0].words[0]}};
    Packet<Element, 2> high = low;
#pragma unroll
    for (int index = 1; index < Count * 4; ++index) {
      const uint32_t pair = packets[index / 4].words[index % 4];
      if constexpr (std::is_same_v<Element, Float16> && Signed) {
        asm("max.NaN.f16x2 %0, %0, %2; min.NaN.f16x2 %1, %1, %2;"
            : "+r"(high.words[0]), "+r"(low.words[0])
            : "r"(pair));
      } else if constexpr (Signed) {
        asm("max.NaN.bf16x2 %0, %0, %2; min.NaN.bf16x2 %1, %1, %2;"
            : "+r"(high.words[0]), "+r"(low.words[0])
            : "r"(pair));
      } else if constexpr (std::is_same_v<Element, Float16>) {
        asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(high.words[0]) : "r"(pair));
      } else {
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(high.words[0]) : "r"(pair));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      extremes.add<Signed>(high[half]);
      if (Signed) extremes.add<Signed>(low[half]);
    }
    return;
  }
#endif
  add_extremes<Signed>(extremes, values);
}

// Over each `lanes` neighbouring threads, a power of two. The whole block must call it.
template <bool Signed>
__device__ __forceinline__ void share_extremes(Extremes& extremes, int lanes) {
#pragma unroll
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    if (offset >= lanes) break;
    extremes.high = max(extremes.high, __shfl_xor_sync(kAllLanes, extremes.high, offset));
    if (Signed) extremes.low = min(extremes.low, __shfl_xor_sync(kAllLanes, extremes.low, offset));
  }
  if (lanes <= kWarpSize) return;
  __shared__ int2 of_warp[kThreads / kWarpSize];
  const int warps = lanes / kWarpSize;
  const int own = threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == 0) of_warp[own] = {extremes.low, extremes.high};
  __syncthreads();
  for (int other = 1; other < warps; ++other) {
    extremes = {min(extremes.low, of_warp[own ^ other].x), max(extremes.high, of_warp[own ^ other].y)};
  }
  __syncthreads();
}

// Only here can a quotient lie well outside its codes, when a subnormal scale has lost its precision.
template <class Codec>
__device__ __noinline__ float divide_slowly(float value, Divisor<Codec::kHasOffset> divisor) {
  return divisor.spoilt() ? 0.0F : Codec::saturate(divisor(value));
}

// A product with the correctly rounded reciprocal, mended once by its exact remainder, is the correctly rounded
// quotient (Markstein), as long as nothing underflows or overflows. The remainder's sign is chosen so that -0 stays -0.
template <class Codec, int Count>
__device__ __forceinline__ void divide(Eight (&values)[Count], const Divisor<Codec::kHasOffset>& divisor,
                                       const Extremes& extremes) {
  // A tensor scale from the caller can leave a group far larger than its scale.
  if (divisor.by > 0x1p-50F && divisor.by < 0x1p50F && extremes.greatest() < 0x1p70F) {
    const float reciprocal = __frcp_rn(divisor.by);
#pragma unroll
    for (int index = 0; index < Count * kOctet; ++index) {
      float& value = values[index / kOctet].at[index % kOctet];
      const float numerator = Codec::kHasOffset ? value - divisor.offset : value;
      const float estimate = numerator * reciprocal;
      value = fmaf(-fmaf(estimate, divisor.by, -numerator), reciprocal, estimate);
    }
  } else {
#pragma unroll
    for (int index = 0; index < Count * kOctet; ++index) {
      float& value = values[index / kOctet].at[index % kOctet];
      // Groups of zeros are common, and need no call.
      if (Codec::kHasOffset || value != 0 || divisor.spoilt()) value = divide_slowly<Codec>(value, divisor);
    }
  }
}

}  // namespace opsmith::quant
