// How the blocks of a running kernel pass values to one another. A value's last bit is the parity of the layer that
// wrote it, and a reader spins until it sees the parity that it expects. So no grid-wide barrier or fence is needed.
//
// All layers use the same buffers, which therefore stay in the L2 cache. No value is overwritten too soon: whatever a
// layer writes depends on all that the layer before wrote, and each reader publishes something after it has read.
#pragma once

#include "common/packets.cuh"
#include "common/warp.cuh"

namespace opsmith::inference::resident {

// What the buffers hold before the first layer, whose parity is 0.
inline constexpr uint32_t kUnwritten = 1;

__device__ __forceinline__ uint32_t with_parity(float value, int layer) {
  return (__float_as_uint(value) & ~1U) | (layer & 1);
}

__device__ __forceinline__ void publish(float* to, float value, int layer) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(with_parity(value, layer)) : "memory");
}

__device__ __forceinline__ void publish(float* to, const Quad& values, int layer) {
  const auto& [x, y, z, w] = values.at;
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(with_parity(x, layer)),
               "r"(with_parity(y, layer)), "r"(with_parity(z, layer)), "r"(with_parity(w, layer))
               : "memory");
}

__device__ __forceinline__ Quad load_published(const float* from) {
  Quad quad;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.at[0]), "=f"(quad.at[1]), "=f"(quad.at[2]), "=f"(quad.at[3])
               : "l"(from)
               : "memory");
  return quad;
}

// Which values a reader accepts.
struct Parity {
  uint32_t bit;
  uint32_t mask;

  __device__ __forceinline__ static Parity of(int layer) { return {layer & 1U, 1}; }
  // For what an earlier kernel wrote.
  __device__ __forceinline__ static Parity any() { return {0, 0}; }

  // The whole warp calls this and `await`.
  template <int Count>
  __device__ __forceinline__ bool accepts(const Quad (&quads)[Count]) const {
    uint32_t differences = 0;
#pragma unroll
    for (int index = 0; index < 4 * Count; ++index)
      differences |= __float_as_uint(quads[index / 4].at[index % 4]) ^ bit;
    return __all_sync(kAllLanes, (differences & mask) == 0);
  }

  // Waits for the quads at these offsets.
  template <int Count>
  __device__ __forceinline__ void await(const float* from, const int (&offsets)[Count], Quad (&quads)[Count]) const {
    do {
#pragma unroll
      for (int index = 0; index < Count; ++index) quads[index] = load_published(from + offsets[index]);
    } while (!accepts(quads));
  }
};

// Where an exact zero matters.
__device__ __forceinline__ Quad without_parity(Quad quad) {
#pragma unroll
  for (float& value : quad.at) value = __uint_as_float(__float_as_uint(value) & ~1U);
  return quad;
}

}  // namespace opsmith::inference::resident
