// Weights and inputs as tensor cores take them, 128 columns at a time: one slice, which is one to four groups of codes.
//
// Four neighbouring lanes share a row's slice, and each has four octets of 8 neighbouring columns. An octet becomes
// four pairs of 16-bit numbers. Which columns those are follows from how the weights are stored, and inputs are laid to
// match.
#pragma once

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/split_operands.cuh"
#include "matrix.hpp"

namespace opsmith::inference {

inline constexpr int kSliceColumns = kGroupColumns;
inline constexpr int kSliceOctets = kSliceColumns / 8;

// A way of storing weights. Codes become float16 numbers that are exact, but for a power of two.
template <Coding Codes, class Element = Float16>
struct Storage {
  using Operand = Element;
  static constexpr bool kCoded = Codes != Coding::kFloats;
  static constexpr int kBits = kCoded ? bits_of(Codes) : 16;
  static constexpr int kSliceBytes = kSliceColumns * kBits / 8;
  static constexpr float kUnit = Codes == Coding::kFp8 ? 0x1p8F : Codes == Coding::kFp6 ? 0x1p12F : 1.0F;

  // What a group's word stands for. A default one has a zero point of 0.
  struct Group {
    float scale = 1;     // without kUnit
    uint32_t zeros = 0;  // the zero point's code, in both halves

    Group() = default;
    // `mask` is the matrix's zero_point_mask().
    __device__ __forceinline__ Group(uint32_t word, uint32_t mask)
        : scale(reinterpret_bits<float>(word & ~mask)), zeros((word & mask) * 0x10001U) {}
  };

  // A lane's 32 weights of one row. Those of 4 or 6 bits are neighbours, and so of one group.
  struct Share {
    uint32_t words[kBits];

    // `load(Words{}, valid, byte)` reads from the slice, of which `columns` exist: a multiple of 32.
    template <class Load>
    __device__ __forceinline__ void fetch(int lane, int columns, Load load) {
      using Words = std::conditional_t<kBits == 6, uint2, uint4>;
      constexpr int kWords = sizeof(Words) / 4;
#pragma unroll
      for (int piece = 0; piece < kBits / kWords; ++piece) {
        const int byte = kBits == 6 ? 24 * lane + 8 * piece : 64 * piece + 16 * lane;
        const Words loaded = load(Words{}, byte * 8 < columns * kBits, byte);
        memcpy(words + piece * kWords, &loaded, sizeof loaded);
      }
    }

    // Floats pair with their neighbours, and a code with the one four columns on. Integers lose their zero point.
    __device__ __forceinline__ uint4 octet(int index, const Group& group = {}) const {
      const uint32_t* from = words + index * kBits / 4;
      if constexpr (!kCoded) {
        return {from[0], from[1], from[2], from[3]};
      } else {
        const auto at = [&](int column) { return pair(from, index, column, group.zeros); };
        return {at(0), at(1), at(2), at(3)};
      }
    }
  };

  // The lane, and which of its octets, for the slice's octet number `octet`.
  __device__ __forceinline__ static int lane_of(int octet) {
    return kBits == 16 ? octet % 4 : kBits == 8 ? octet % 8 / 2 : octet / 4;
  }
  __device__ __forceinline__ static int index_of(int octet) {
    return kBits == 16 ? octet / 4 : kBits == 8 ? octet / 8 * 2 + octet % 2 : octet % 4;
  }

 private:
  __device__ __forceinline__ static uint32_t masked_xor(uint32_t word, uint32_t mask, uint32_t flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
    return word;
  }

  __device__ __forceinline__ static uint32_t multiply_add_pair(uint32_t pair, uint32_t factor, uint32_t addends) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor * 0x10001U), "r"(addends));
    return pair;
  }

  __device__ __forceinline__ static uint32_t pair(const uint32_t* from, int octet, int column, uint32_t zeros) {
    // 1,024 has a last place of 1, so an integer in its low bits adds to it. Flipping the sign bit makes it unsigned.
    constexpr uint32_t kOne = 0x3c00;
    if constexpr (Codes == Coding::kInt4) {
      const uint32_t word = from[0] >> column / 2 * 8;
      if (column % 2 == 0)
        return multiply_add_pair(masked_xor(word, 0x000f000f, 0x64086408), kOne, 0xe408e408 ^ zeros);       // -1,032
      return multiply_add_pair(masked_xor(word, 0x00f000f0, 0x64806480), 0x2c00, 0xd480d480 ^ zeros << 4);  // /16, -72
    } else if constexpr (Codes == Coding::kInt8) {
      const uint32_t bytes = __byte_perm(from[0], from[1], 0x4400 + 0x1111 * column);
      return multiply_add_pair(masked_xor(bytes, 0x00ff00ff, 0x64806480), kOne, 0xe480e480 ^ zeros);  // -1,152
    } else if constexpr (Codes == Coding::kFp8) {
      const uint32_t tops = __byte_perm(from[0], from[1], 0x4400 + 0x1111 * column);
      return masked_xor(tops >> 1, 0x3f803f80, tops & 0x80008000U);
    } else {
      // An octet is six bytes, and every other one starts in the middle of a word.
      const int top_bit = octet % 2 * 16 + 6 * column + 5;
      const int byte = top_bit / 8;
      const uint32_t order = (byte + 7) % 8 | byte << 4 | (byte + 2) << 8 | (byte + 3) << 12;
      const uint32_t tops = __byte_perm(from[0], from[1], order) << (7 - top_bit % 8);
      return masked_xor(tops >> 2, 0x1f001f00, tops & 0x80008000U);
    }
  }
};

// Calls body(Storage{}) for 16-bit or coded weights.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Body>
OPSMITH_INLINE void with_storage(Coding coding, Type type, Body body) {
  if (coding == Coding::kInt8) return body(Storage<Coding::kInt8>{});
  if (coding == Coding::kInt4) return body(Storage<Coding::kInt4>{});
  if (coding == Coding::kFp8) return body(Storage<Coding::kFp8>{});
  if (coding == Coding::kFp6) return body(Storage<Coding::kFp6>{});
  if (type == Type::kFloat16) return body(Storage<Coding::kFloats>{});
  body(Storage<Coding::kFloats, Bfloat16>{});
}

// Whether a matrix can be read as slices, with at most a scale for each and no zero point.
inline bool has_whole_pieces(const Linear& linear) {
  return !linear.column_major && linear.bits() <= 16 && linear.columns % 32 == 0 &&
         is_aligned(linear.weight.data, 16) && !linear.has_zero_points && linear.group_columns() == kSliceColumns;
}

}  // namespace opsmith::inference
