// Turns codes into 16-bit floats for the tensor cores, an octet of 8 neighbouring columns at a time.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "common/ptx.cuh"
#include "matrix.hpp"

namespace opsmith::inference::gemv {

// The floats are exact, but for the power of two kUnit. Only int4 may become bfloat16.
template <Coding Codes, class Element = Float16>
struct Codec {
  using Operand = Element;
  static constexpr int kBits = bits_of(Codes);
  static constexpr float kUnit = Codes == Coding::kFp8 ? 0x1p8F : Codes == Coding::kFp6 ? 0x1p12F : 1.0F;

  // What a group's word stands for.
  struct Group {
    float scale;     // without kUnit
    uint32_t zeros;  // the zero point's code, in both halves

    // `mask` is the matrix's zero_point_mask().
    __device__ __forceinline__ Group(uint32_t word, uint32_t mask)
        : scale(reinterpret_bits<float>(word & ~mask)), zeros((word & mask) * 0x10001U) {}
  };

  // Octet number `index` of `words`, as four pairs: each code with the one four columns on. Integers lose their zero
  // point.
  __device__ __forceinline__ static uint4 octet(const uint32_t* words, int index, const Group& group) {
    const auto at = [&](int column) { return pair(words + index * kBits / 4, index, column, group.zeros); };
    return {at(0), at(1), at(2), at(3)};
  }

 private:
  __device__ __forceinline__ static uint32_t multiply_add_pair(uint32_t pair, uint32_t factor, uint32_t addends) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor * 0x10001U), "r"(addends));
    return pair;
  }

  __device__ __forceinline__ static uint32_t pair(const uint32_t* from, int octet, int column, uint32_t zeros) {
    // 1,024 has a last place of 1, so an integer in its low bits adds to it. Flipping the sign bit makes it unsigned.
    constexpr uint32_t kOne = 0x3c00;
    if constexpr (Codes == Coding::kInt4 && std::is_same_v<Element, Bfloat16>) {
      // In bfloat16, from sm_80, it is 128 that has a last place of 1.
      uint32_t codes = masked_xor(from[0] >> 4 * column, 0x000f000f, 0x43084308);
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(codes) : "r"(0x3f803f80), "r"(0xc308c308 ^ zeros));  // -136
      return codes;
    } else if constexpr (Codes == Coding::kInt4) {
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

}  // namespace opsmith::inference::gemv
