// Elements of a type that is known only at run time. Fetching is kept apart from widening, so that a thread has all of
// its loads in flight before it waits for the first.
#pragma once

#include "common/packets.cuh"

namespace opsmith::optimizer {

template <int Count>
struct Fetched;

template <>
struct Fetched<1> {
  float value = 0;

  __device__ __forceinline__ void fetch(Floats from, int64_t offset) { value = from.get(offset); }
  __device__ __forceinline__ void widen_into(float (&values)[1], Type /*type*/) const { values[0] = value; }
  __device__ __forceinline__ static void put(Floats to, int64_t offset, const float (&values)[1]) {
    to.set(offset, values[0]);
  }
};

// The address must be aligned to four elements.
template <>
struct Fetched<4> {
  Packet<float, 4> bits{};

  __device__ __forceinline__ void fetch(Floats from, int64_t offset) {
    const uint32_t wide = from.type == Type::kFloat32;
    asm volatile(
        "{ .reg .pred wide; setp.ne.u32 wide, %5, 0;"
        " @wide ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; @!wide ld.global.v2.u32 {%0, %1}, [%4]; }"
        : "=r"(bits.words[0]), "=r"(bits.words[1]), "=r"(bits.words[2]), "=r"(bits.words[3])
        : "l"(from.as<char>() + (offset << (1 + wide))), "r"(wide)
        : "memory");
  }

  __device__ __forceinline__ void widen_into(float (&values)[4], Type type) const {
    with_element(type, [&](auto element) {
      Packet<decltype(element), 4> packet;
      memcpy(&packet, &bits, sizeof packet);
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) values[lane] = packet[lane];
    });
  }

  __device__ __forceinline__ static void put(Floats to, int64_t offset, const float (&values)[4]) {
    store_quad<true>(to, offset, 4, {{values[0], values[1], values[2], values[3]}});
  }
};

}  // namespace opsmith::optimizer
