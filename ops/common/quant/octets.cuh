// Eight values or codes at a time, between memory and registers.
#pragma once

#include "common/packets.cuh"
#include "common/quant/jobs.hpp"
#include "common/quant/octet.hpp"
#include "common/quant/scaling.hpp"

namespace opsmith::quant {

inline constexpr int kThreads = 128;

struct Eight {
  float at[kOctet];
};

template <class Element>
__device__ __forceinline__ Eight widened(const Packet<Element, kOctet>& packet) {
  Eight eight;
#pragma unroll
  for (int index = 0; index < kOctet; ++index) eight.at[index] = packet[index];
  return eight;
}

// The address must be aligned to 16 bytes.
__device__ __forceinline__ Eight load_eight(Floats from) {
  return with_element(from.type, [&](auto element) {
    return widened(Packet<decltype(element), kOctet>::load(from.as<decltype(element)>()));
  });
}

// One instruction for each two values, where the GPU has it.
template <class Element>
__device__ __forceinline__ Packet<Element, kOctet> narrowed(const Eight& eight) {
#if __CUDA_ARCH__ >= 800
  if constexpr (!std::is_same_v<Element, float>) {
    Packet<Element, kOctet> packet;
#pragma unroll
    for (int pair = 0; pair < kOctet / 2; ++pair) {
      const float low = eight.at[2 * pair];
      const float high = eight.at[2 * pair + 1];
      if constexpr (std::is_same_v<Element, Float16>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packet.words[pair]) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packet.words[pair]) : "f"(high), "f"(low));
      }
    }
    return packet;
  }
#endif
  return Packet<Element, kOctet>::rounded(reinterpret_bits<Packet<float, kOctet>>(eight));
}

__device__ __forceinline__ void store_eight(Floats to, const Eight& eight) {
  with_element(to.type, [&](auto element) { narrowed<decltype(element)>(eight).store(to.as<decltype(element)>()); });
}

__device__ __forceinline__ bool lies_on(const void* address, unsigned bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// The first `valid` codes, to any address. The others must be zero.
template <int Bits>
__device__ __forceinline__ void store_octet(uint8_t* to, const Octet<Bits>& octet, int valid) {
  if (Bits % 4 == 0 && valid == kOctet && lies_on(to, 4)) {
#pragma unroll
    for (int word = 0; word < Bits / 4; ++word) reinterpret_cast<uint32_t*>(to)[word] = octet.words[word];
    return;
  }
#pragma unroll
  for (int byte = 0; byte < Bits; ++byte) {
    if (byte * 8 < valid * Bits) to[byte] = static_cast<uint8_t>(octet.words[byte / 4] >> byte % 4 * 8);
  }
}

// The address must be aligned to kOctetAlignment.
template <int Bits>
inline constexpr unsigned kOctetAlignment = Bits % 4 == 0 ? 4 : 2;

template <int Bits>
__device__ __forceinline__ Octet<Bits> load_octet(const uint8_t* from) {
  Octet<Bits> octet;
  if constexpr (Bits % 4 == 0) {
#pragma unroll
    for (int word = 0; word < Bits / 4; ++word)
      octet.words[word] = __ldg(reinterpret_cast<const uint32_t*>(from) + word);
  } else {
#pragma unroll
    for (int half = 0; half < Bits / 2; ++half) {
      octet.words[half / 2] |= uint32_t{__ldg(reinterpret_cast<const uint16_t*>(from) + half)} << half % 2 * 16;
    }
  }
  return octet;
}

template <int Bits>
__device__ __forceinline__ Octet<Bits> load_octet(const uint8_t* from, int valid) {
  if (valid == kOctet && lies_on(from, kOctetAlignment<Bits>)) return load_octet<Bits>(from);
  Octet<Bits> octet;
#pragma unroll
  for (int byte = 0; byte < Bits; ++byte) {
    if (byte * 8 < valid * Bits) octet.words[byte / 4] |= uint32_t{from[byte]} << byte % 4 * 8;
  }
  return octet;
}

// A codec may overload this and the next. A funnel shift takes a code's low bits in at the top, with no mask, and the
// top is where a float has its sign.
template <class Codec>
__device__ __forceinline__ Octet<Codec::kBits> encode_each(const Codec& codec, const Eight& scaled) {
  constexpr int kBits = Codec::kBits;
  constexpr int kTogether = kBits == 4 ? 8 : kBits == 12 ? 2 : 4;
  Octet<kBits> octet;
#pragma unroll
  for (int first = 0; first < kOctet; first += kTogether) {
    uint32_t codes = 0;
#pragma unroll
    for (int index = first; index < first + kTogether; ++index) {
      codes = __funnelshift_r(codes, codec.round(scaled.at[index]), kBits);
      if constexpr (Codec::kSignApart) {
        asm("lop3.b32 %0, %0, %1, 0x80000000, 0xd8;" : "+r"(codes) : "r"(__float_as_uint(scaled.at[index])));
      }
    }
    octet.put(first, codes >> (32 - kTogether * kBits), kTogether);
  }
  return octet;
}

template <class Codec>
__device__ __forceinline__ Eight decode_each(const Codec& codec, const Octet<Codec::kBits>& octet, Scaling scaling) {
  Eight eight;
#pragma unroll
  for (int index = 0; index < kOctet; ++index) eight.at[index] = codec.decode(octet.get(index), scaling);
  return eight;
}

// For the fast kernels: groups of a power of two, whose codes follow one another or, in DeepSpeed's layout, lie at even
// distances.
template <class Codec>
struct EvenGroups {
  uint8_t* codes;
  int64_t count;   // of values
  uint32_t pitch;  // from one group's codes to the next's
  int shift;       // log2 of the group's size

  // False unless the grid is such, with groups of `least` to `most` and every group's codes aligned.
  bool describe(const Grid& grid, int64_t least, int64_t most, int64_t alignment) {
    const int64_t size = grid.group_size;
    const int64_t distance = Codec::kAlignedCodes ? size * Codec::kBits / 8 : grid.pitch;
    if (size < least || size > most || (size & (size - 1)) != 0) return false;
    if (Codec::kAlignedCodes && !grid.is_seamless(Codec::kBits)) return false;
    *this = {grid.codes, grid.rows * grid.columns, static_cast<uint32_t>(distance), 0};
    while (int64_t{1} << shift < size) ++shift;
    return distance == pitch && distance % alignment == 0 && is_aligned(codes, alignment);
  }

  // A value is at `base`, which is the block's and a multiple of a power of two, plus an `offset` below that power. So
  // most of the 64-bit arithmetic is done once for a warp.
  __device__ __forceinline__ int64_t group_at(int64_t base, uint32_t offset) const {
    return (base >> shift) + (offset >> shift);
  }

  __device__ __forceinline__ uint8_t* codes_at(int64_t base, uint32_t offset) const {
    if (Codec::kAlignedCodes) return codes + base / kOctet * Codec::kBits + offset / kOctet * Codec::kBits;
    return codes + group_at(base, offset) * pitch +
           ((static_cast<uint32_t>(base) + offset) & ((1U << shift) - 1)) / kOctet * Codec::kBits;
  }

  // How many of the `most` values from `base` on there are.
  __device__ __forceinline__ uint32_t count_from(int64_t base, int64_t most) const {
    return static_cast<uint32_t>(min(count - base, most));
  }
};

// For kernels that loop until the work is done.
inline unsigned blocks_for(int64_t threads) {
  return static_cast<unsigned>(std::min<int64_t>(ceil_div<int64_t>(threads, kThreads), 1 << 30));
}

}  // namespace opsmith::quant
