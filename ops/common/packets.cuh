// Moving several neighbouring elements with one instruction.
#pragma once

#include <cuda_runtime.h>

#include "common/floats.hpp"

namespace opsmith {

// Kept as whole words, so that the compiler leaves 16-bit elements packed in their registers until they are used.
template <class Element, int Count>
struct alignas(sizeof(Element) * Count < 16 ? sizeof(Element) * Count : 16) Packet {
  uint32_t words[sizeof(Element) * Count / 4];

  __device__ __forceinline__ static Packet load(const Element* from) { return *reinterpret_cast<const Packet*>(from); }
  __device__ __forceinline__ void store(Element* to) const { *reinterpret_cast<Packet*>(to) = *this; }

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (std::is_same_v<Element, float>) {
      return __uint_as_float(words[index]);
    } else {
      return widen(Element{static_cast<uint16_t>(words[index / 2] >> index % 2 * 16)});
    }
  }

  __device__ __forceinline__ static Packet rounded(const Packet<float, Count>& wide) {
    if constexpr (std::is_same_v<Element, float>) {
      return wide;
    } else {
      Packet packet;
#pragma unroll
      for (int index = 0; index < Count; index += 2) {
        packet.words[index / 2] =
            round_to<Element>(wide[index]).bits | uint32_t{round_to<Element>(wide[index + 1]).bits} << 16;
      }
      return packet;
    }
  }
};

// Four floats in registers.
struct Quad {
  float at[4];

  __device__ __forceinline__ float sum() const { return (at[0] + at[1]) + (at[2] + at[3]); }

  __device__ __forceinline__ float largest_magnitude() const {
    return fmaxf(fmaxf(fabsf(at[0]), fabsf(at[1])), fmaxf(fabsf(at[2]), fabsf(at[3])));
  }

  __device__ __forceinline__ void add(const Quad& other) {
#pragma unroll
    for (int index = 0; index < 4; ++index) at[index] += other.at[index];
  }

  __device__ __forceinline__ void multiply(const Quad& other) {
#pragma unroll
    for (int index = 0; index < 4; ++index) at[index] *= other.at[index];
  }

  __device__ __forceinline__ float dot(const Quad& other) const {
    return at[0] * other.at[0] + at[1] * other.at[1] + at[2] * other.at[2] + at[3] * other.at[3];
  }
};

// Reads the first `valid` of four elements; the rest are zero. If Aligned, `valid` is below 1 or above 3.
template <bool Aligned, class Element>
__device__ __forceinline__ Quad load_quad(const Element* from, int valid) {
  Quad quad;
  if constexpr (Aligned) {
    const auto packet = valid > 0 ? Packet<Element, 4>::load(from) : Packet<Element, 4>{};
#pragma unroll
    for (int index = 0; index < 4; ++index) quad.at[index] = packet[index];
  } else {
#pragma unroll
    for (int index = 0; index < 4; ++index) quad.at[index] = widen(index < valid ? from[index] : Element{});
  }
  return quad;
}

template <bool Aligned>
__device__ __forceinline__ Quad load_quad(Floats from, int64_t offset, int valid) {
  return with_element(from.type,
                      [&](auto element) { return load_quad<Aligned>(from.as<decltype(element)>() + offset, valid); });
}

// `valid` is 1 or more.
template <bool Aligned>
__device__ __forceinline__ void store_quad(Floats to, int64_t offset, int valid, const Quad& quad) {
  with_element(to.type, [&](auto element) {
    using Element = decltype(element);
    if constexpr (Aligned) {
      Packet<Element, 4>::rounded(reinterpret_bits<Packet<float, 4>>(quad)).store(to.as<Element>() + offset);
    } else {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (index < valid) to.as<Element>()[offset + index] = round_to<Element>(quad.at[index]);
      }
    }
  });
}

// Zero unless `valid`. It takes no branch, so any number of these are in flight together.
__device__ __forceinline__ Quad load_quad_if(bool valid, const float* from) {
  Quad quad{};
  asm volatile("{ .reg .pred valid; setp.ne.u32 valid, %5, 0; @valid ld.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(quad.at[0]), "+f"(quad.at[1]), "+f"(quad.at[2]), "+f"(quad.at[3])
               : "l"(from), "r"(uint32_t{valid})
               : "memory");
  return quad;
}

// A uint4 or uint2 of constants that are read once, or zeros unless `valid`.
template <class Words>
__device__ __forceinline__ Words load_streaming(bool valid, const void* address) {
  Words value{};
  if (!valid) return value;
  if constexpr (std::is_same_v<Words, uint4>) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address));
  } else {
    asm volatile("ld.global.nc.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(address));
  }
  return value;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace opsmith
