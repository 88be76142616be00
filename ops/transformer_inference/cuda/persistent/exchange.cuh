// How the blocks of a running kernel pass values to one another. A place is blank before the step, and is written once.
// So a value is its own signal: a reader waits until it is there, and needs no barrier or fence.
#pragma once

#include "common/packets.cuh"

namespace opsmith::inference {

// One of the NaNs.
inline constexpr uint32_t kBlank = 0xffffffffU;

__device__ __forceinline__ float unlike_blank(float value) { return __uint_as_float(min(__float_as_uint(value), kBlank - 1)); }

__device__ __forceinline__ void publish(float* to, float value) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(unlike_blank(value)) : "memory");
}

// Waits for the quads from[index] that are not null. The others become zeros.
template <int Count>
__device__ __forceinline__ void await(const float* const (&from)[Count], Quad (&quads)[Count]) {
  bool missing[Count];
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    quads[index] = {};
    missing[index] = from[index] != nullptr;
  }
  for (bool any = true; any;) {
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      auto& [x, y, z, w] = quads[index].at;
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                   : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                   : "l"(from[index]), "r"(uint32_t{missing[index]})
                   : "memory");
    }
    any = false;
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const auto& [x, y, z, w] = quads[index].at;
      missing[index] = max(max(__float_as_uint(x), __float_as_uint(y)), max(__float_as_uint(z), __float_as_uint(w))) == kBlank;
      any |= missing[index];
    }
  }
}

__device__ __forceinline__ Quad await(const float* from) {
  Quad quad[1];
  await({from}, quad);
  return quad[0];
}

}  // namespace opsmith::inference
