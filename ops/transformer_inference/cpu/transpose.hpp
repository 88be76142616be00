// Transposes a square of kLanes vectors in registers. For kernels.cpp only.
#pragma once

#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

// zip interleaves the low (Half 0) or high (Half 1) halves of two vectors, within every kZipLanes lanes.
#if defined(OPSMITH_SIMD_AVX512)

inline constexpr int kZipLanes = 16;
template <int Half>
OPSMITH_INLINE Vector zip(Vector a, Vector b) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  return _mm512_permutex2var_ps(a, _mm512_add_epi32(low, _mm512_set1_epi32(8 * Half)), b);
}

#elif defined(OPSMITH_SIMD_AVX2)

inline constexpr int kZipLanes = 4;
template <int Half>
OPSMITH_INLINE Vector zip(Vector a, Vector b) {
  return Half == 0 ? _mm256_unpacklo_ps(a, b) : _mm256_unpackhi_ps(a, b);
}

#elif defined(OPSMITH_SIMD_NEON)

inline constexpr int kZipLanes = 4;
template <int Half>
OPSMITH_INLINE Vector zip(Vector a, Vector b) {
  return Half == 0 ? vzip1q_f32(a, b) : vzip2q_f32(a, b);
}

#else

inline constexpr int kZipLanes = 4;
template <int Half>
OPSMITH_INLINE Vector zip(Vector a, Vector b) {
  const float lanes[] = {a.lanes[2 * Half], b.lanes[2 * Half], a.lanes[2 * Half + 1], b.lanes[2 * Half + 1]};
  return load(lanes);
}

#endif

// log2(n) perfect shuffles transpose n vectors of n lanes.
OPSMITH_INLINE void transpose(Vector (&square)[kLanes]) {
  constexpr int kHalf = kZipLanes / 2;
  OPSMITH_UNROLL_TILE
  for (int round = 0; round < (kZipLanes == 16 ? 4 : 2); ++round) {
    Vector zipped[kLanes];
    OPSMITH_UNROLL_TILE
    for (int to = 0; to < kLanes; to += 2) {
      const int from = to / kZipLanes * kZipLanes + to / 2 % kHalf;
      zipped[to] = zip<0>(square[from], square[from + kHalf]);
      zipped[to + 1] = zip<1>(square[from], square[from + kHalf]);
    }
    OPSMITH_UNROLL_TILE
    for (int index = 0; index < kLanes; ++index) square[index] = zipped[index];
  }
#ifdef OPSMITH_SIMD_AVX2
  // That has transposed four quarters, of which two must change places.
  OPSMITH_UNROLL_TILE
  for (int index = 0; index < 4; ++index) {
    const Vector upper = square[index];
    square[index] = _mm256_permute2f128_ps(upper, square[index + 4], 0x20);
    square[index + 4] = _mm256_permute2f128_ps(upper, square[index + 4], 0x31);
  }
#endif
}

// The same from memory to memory. The strides are those between vectors.
OPSMITH_OUT_OF_LINE inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vector square[kLanes];
  OPSMITH_UNROLL_TILE
  for (int index = 0; index < kLanes; ++index) square[index] = load(from + index * from_stride);
  transpose(square);
  OPSMITH_UNROLL_TILE
  for (int index = 0; index < kLanes; ++index) store(to + index * to_stride, square[index]);
}

}  // namespace opsmith::OPSMITH_ISA
