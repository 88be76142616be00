// Codes, from a panel in shared memory into 16-bit numbers in the A operand of mma.sync or wgmma.
//
// Of every 8 columns, lane 4g + t needs the pair 2t and 2t + 1, in rows g and g + 8. It picks those out of the codes as
// they are stored, so neither operand is reordered. A pair first becomes (code - zero point) / unit, which is exact.
// The unit is a power of two near the largest code, so that scale * unit is as large as the group's weights and fits
// float16 whenever they do.
#pragma once

#include "common/ptx.cuh"
#include "common/warp_gemm.cuh"
#include "cuda/gemm/tiling.hpp"
#include "matrix.hpp"

namespace opsmith::inference::gemm {

// Where a byte lies among lines of up to 128 bytes. Those of a power of two are swizzled, as TMA does it.
__device__ __forceinline__ unsigned swizzled(unsigned line, unsigned byte, unsigned line_bytes = kLineBytes) {
  return line * line_bytes + (byte ^ (line_bytes == 48 ? 0 : line * line_bytes / 8 & line_bytes - 16));
}

template <class Operand>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t pair, uint32_t factors, uint32_t addends) {
  if constexpr (std::is_same_v<Operand, Float16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
#endif
  }
  return pair;
}

// A lane's share of 32 columns of a row, which lie in one group. Only int4 can be `Exact` in bfloat16.
template <Coding Codes, class Exact = Float16>
struct CodeShare {
  static constexpr float kUnit = Codes == Coding::kInt4   ? 0x1p3F
                                 : Codes == Coding::kInt8 ? 0x1p7F
                                 : Codes == Coding::kFp8  ? 0x1p8F
                                                          : 0x1p5F;

  uint32_t pairs[4];

  // `rows` are 8 lines. `zeros` come from zeros_of, and `half` is 0 or 1, for a k-tile's first or last 32 columns.
  __device__ __forceinline__ CodeShare(const char* rows, unsigned lane, int half, uint32_t zeros) {
    constexpr unsigned kBytes = kTileColumns * bits_of(Codes) / 8;
    const unsigned place = lane % 4;
    const auto at = [&](unsigned byte) { return rows + swizzled(lane / 4, half * kBytes / 2 + byte, kBytes); };
    // An integer becomes unsigned when its sign bit is flipped. It then adds to a number whose last place is 1, such as
    // float16's 1,024, by lying in its low bits. The zero point takes the same way.
    if constexpr (Codes == Coding::kInt4) {
      const uint4 words = *reinterpret_cast<const uint4*>(at(0));
      const uint32_t bytes[] = {__byte_perm(words.x, words.y, 0x40 + 0x11 * place),
                                __byte_perm(words.z, words.w, 0x40 + 0x11 * place)};
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        // A byte times 0x1001 has one code at bit 0 and the other at bit 16.
        const uint32_t spread = __dp2a_lo(0x1001U << index % 2 * 16, bytes[index / 2], 0U);
        pairs[index] = multiply_add_pairs<Exact>(masked_xor(spread, twice(0xf), twice(kIsBfloat16 ? 0x4308 : 0x6408)),
                                                 twice(kIsBfloat16 ? 0x3e00 : 0x3000), zeros);
      }
    } else {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        // A small float, moved into a float16's bits, is its number over a power of two.
        if constexpr (Codes == Coding::kFp6) {
          const auto* bytes = reinterpret_cast<const uint8_t*>(at(6 * index + 3 * place / 2));
          const uint32_t both = (bytes[0] | uint32_t{bytes[1]} << 8) >> place % 2 * 4;
          const uint32_t tops = (both & 0x3f) << 10 | (both & 0xfc0) << 20;
          const uint32_t moved = masked_xor(tops >> 2, twice(0x1f00), tops & twice(0x8000));
          pairs[index] = multiply_add_pairs<Float16>(moved, twice(0x5800), 0);
        } else {
          const uint32_t both = *reinterpret_cast<const uint16_t*>(at(8 * index + 2 * place));
          if constexpr (Codes == Coding::kInt8) {
            pairs[index] =
                multiply_add_pairs<Float16>(__byte_perm(both, 0, 0x4140) ^ twice(0x6480), twice(0x2000), zeros);
          } else {
            const uint32_t tops = __byte_perm(both, 0, 0x1404);
            pairs[index] = masked_xor(tops >> 1, twice(0x3f80), tops & twice(0x8000));
          }
        }
      }
    }
  }

  // The weights themselves, by a shorter way than through float16. A code less its zero point is added to a float32 in
  // whose bits 256 is worth 1, and one FMA scales that and takes the float32 away again. With a scale of 22 bits,
  // nothing cancels inexactly.
  __device__ __forceinline__ static CodeShare int8_in_bfloat16(const char* rows, unsigned lane, int half,
                                                               uint32_t group, uint32_t zero_point_mask) {
    constexpr float kOffset = 0x1.8p15F;
    const float scale = __uint_as_float(group & ~(zero_point_mask | 3));
    const int zero = __dp2a_lo(-256 & 0xffff, static_cast<int>(group & zero_point_mask), __float_as_int(kOffset));
    CodeShare share;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int both = *reinterpret_cast<const uint16_t*>(
          rows + swizzled(lane / 4, 32 * half + 8 * index + lane % 4 * 2, kTileColumns));
      const auto weight = [&](int which) {
        return fmaf(__int_as_float(__dp2a_lo(256 << 16 * which, both, zero)), scale, -kOffset * scale);
      };
      share.pairs[index] = pack<Bfloat16>(weight(0), weight(1));
    }
    return share;
  }

  // From a group's word, what is added to the pairs of integers, and what any pairs are then multiplied by.
  __device__ __forceinline__ static uint32_t zeros_of(uint32_t group, uint32_t zero_point_mask) {
    if (Codes != Coding::kInt4) return twice((group & zero_point_mask) ^ 0x80) + twice(0xc800);
    return twice((group & zero_point_mask) ^ 8) + twice(kIsBfloat16 ? 0xc180 : 0xd800);
  }
  __device__ __forceinline__ static float scale_of(uint32_t group, uint32_t zero_point_mask) {
    return __uint_as_float(group & ~zero_point_mask) * kUnit;
  }

  // Makes them the weights, rounded.
  __device__ __forceinline__ void multiply_pairs(uint32_t scales) {
#pragma unroll
    for (uint32_t& pair : pairs) pair = multiply_add_pairs<Exact>(pair, scales, twice(0x8000));
  }

  template <class Operand>
  __device__ __forceinline__ void multiply(float scale) {
    if constexpr (std::is_same_v<Operand, Exact>) {
      multiply_pairs(pack<Operand>(scale, scale));
    } else {
#pragma unroll
      for (uint32_t& pair : pairs) {
        const float2 wide = unpack<Exact>(pair);
        pair = pack<Operand>(wide.x * scale, wide.y * scale);
      }
    }
  }

 private:
  CodeShare() = default;

  static constexpr bool kIsBfloat16 = std::is_same_v<Exact, Bfloat16>;

  __device__ __forceinline__ static constexpr uint32_t twice(uint32_t bits) { return bits * 0x10001U; }
};

// Calls body(codes), with a coding of more than 4 bits in `codes.value`.
template <class Body>
__device__ __forceinline__ void with_wide_coding(Coding coding, Body body) {
  if (coding == Coding::kInt8) return body(std::integral_constant<Coding, Coding::kInt8>{});
  if (coding == Coding::kFp8) return body(std::integral_constant<Coding, Coding::kFp8>{});
  body(std::integral_constant<Coding, Coding::kFp6>{});
}

}  // namespace opsmith::inference::gemm
