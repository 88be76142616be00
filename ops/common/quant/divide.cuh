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

// Over each `lanes` neighbouring lanes, a power of two. The whole warp must call it.
template <bool Signed>
__device__ __forceinline__ void share_extremes(Extremes& extremes, int lanes) {
#pragma unroll
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    if (offset >= lanes) break;
    extremes.high = max(extremes.high, __shfl_xor_sync(kAllLanes, extremes.high, offset));
    if (Signed) extremes.low = min(extremes.low, __shfl_xor_sync(kAllLanes, extremes.low, offset));
  }
}

template <bool HasOffset>
__device__ __noinline__ float divide_slowly(float value, Divisor<HasOffset> divisor) {
  return divisor.spoilt() ? 0.0F : divisor(value);
}

// A product with the correctly rounded reciprocal, mended once by its exact remainder, is the correctly rounded
// quotient (Markstein), as long as nothing underflows. The remainder's sign is chosen so that -0 stays -0.
template <bool HasOffset, int Count>
__device__ __forceinline__ void divide(Eight (&values)[Count], const Divisor<HasOffset>& divisor) {
  if (divisor.by > 0x1p-50F && divisor.by < 0x1p50F) {
    const float reciprocal = __frcp_rn(divisor.by);
#pragma unroll
    for (int index = 0; index < Count * kOctet; ++index) {
      float& value = values[index / kOctet].at[index % kOctet];
      const float numerator = HasOffset ? value - divisor.offset : value;
      const float estimate = numerator * reciprocal;
      value = fmaf(-fmaf(estimate, divisor.by, -numerator), reciprocal, estimate);
    }
  } else {
#pragma unroll
    for (int index = 0; index < Count * kOctet; ++index) {
      float& value = values[index / kOctet].at[index % kOctet];
      // Groups of zeros are common, and need no call.
      if (HasOffset || value != 0 || divisor.spoilt()) value = divide_slowly(value, divisor);
    }
  }
}

}  // namespace opsmith::quant
