// How the blocks of a running kernel pass values to one another. Activation buffers are filled with a NaN sentinel
// before the step and are written once. A consumer spins until the sentinel is overwritten, so it needs no barrier or
// fence.
#pragma once

#include "common/packets.cuh"

namespace opsmith::inference::sm90 {

// One of the NaNs. The embedding gives only the usual one.
inline constexpr uint32_t kSentinel = 0xffffffffU;

__device__ __forceinline__ float unlike_sentinel(float value) {
  return __uint_as_float(min(__float_as_uint(value), kSentinel - 1));
}

__device__ __forceinline__ void publish(float* to, float value) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(unlike_sentinel(value)) : "memory");
}

// Waits for the quads at these offsets.
template <int Count>
__device__ __forceinline__ void await(const float* from, const int (&offsets)[Count], Quad (&quads)[Count]) {
  uint32_t highest = 0;
  do {
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      auto& [x, y, z, w] = quads[index].at;
      asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(x), "=f"(y), "=f"(z), "=f"(w)
                   : "l"(from + offsets[index])
                   : "memory");
    }
    highest = 0;
#pragma unroll
    for (int index = 0; index < 4 * Count; ++index)
      highest = max(highest, __float_as_uint(quads[index / 4].at[index % 4]));
  } while (highest == kSentinel);
}

}  // namespace opsmith::inference::sm90
