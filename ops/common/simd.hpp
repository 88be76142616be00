// A vector of floats as wide as the instruction set that this source is being compiled for.
// For `simd_sources` only: everything here and in them lives in the namespace OPSMITH_ISA.
#pragma once

#include <cstdint>

#include "common/floats.hpp"

#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)
#include <immintrin.h>
#elif defined(OPSMITH_SIMD_NEON)
#include <arm_neon.h>
#endif

namespace opsmith::OPSMITH_ISA {

#if defined(OPSMITH_SIMD_AVX512)

using Vector = __m512;
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

OPSMITH_INLINE __m256i load_codes(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
OPSMITH_INLINE Vector splat(float value) { return _mm512_set1_ps(value); }
OPSMITH_INLINE Vector load(const float* from) { return _mm512_loadu_ps(from); }
OPSMITH_INLINE Vector load(const Float16* from) { return _mm512_cvtph_ps(load_codes(from)); }
OPSMITH_INLINE Vector load(const Bfloat16* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_codes(from)), 16));
}
OPSMITH_INLINE void store(float* to, Vector value) { _mm512_storeu_ps(to, value); }
OPSMITH_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
OPSMITH_INLINE float sum(Vector value) { return _mm512_reduce_add_ps(value); }

#elif defined(OPSMITH_SIMD_AVX2)

using Vector = __m256;
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

OPSMITH_INLINE __m128i load_codes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
OPSMITH_INLINE Vector splat(float value) { return _mm256_set1_ps(value); }
OPSMITH_INLINE Vector load(const float* from) { return _mm256_loadu_ps(from); }
OPSMITH_INLINE Vector load(const Float16* from) { return _mm256_cvtph_ps(load_codes(from)); }
OPSMITH_INLINE Vector load(const Bfloat16* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_codes(from)), 16));
}
OPSMITH_INLINE void store(float* to, Vector value) { _mm256_storeu_ps(to, value); }
OPSMITH_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
OPSMITH_INLINE float sum(Vector value) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

#elif defined(OPSMITH_SIMD_NEON)

using Vector = float32x4_t;
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

OPSMITH_INLINE Vector splat(float value) { return vdupq_n_f32(value); }
OPSMITH_INLINE Vector load(const float* from) { return vld1q_f32(from); }
OPSMITH_INLINE Vector load(const Float16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
OPSMITH_INLINE Vector load(const Bfloat16* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
}
OPSMITH_INLINE void store(float* to, Vector value) { vst1q_f32(to, value); }
OPSMITH_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
OPSMITH_INLINE float sum(Vector value) { return vaddvq_f32(value); }

#else

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

// Left as an array, it is kept in a register by some loops and taken apart by others.
#ifdef __GNUC__
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
#else
using Lanes = float[kLanes];
#endif

struct Vector {
  Lanes lanes;
};

OPSMITH_INLINE Vector splat(float value) {
  Vector all{};
  for (int lane = 0; lane < kLanes; ++lane) all.lanes[lane] = value;
  return all;
}
template <class Element>
OPSMITH_INLINE Vector load(const Element* from) {
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = widen_at(from + lane);
  Vector value;
  memcpy(&value, lanes, sizeof value);
  return value;
}
OPSMITH_INLINE void store(float* to, Vector value) { memcpy(to, &value, sizeof value); }
OPSMITH_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#ifdef __GNUC__
  c.lanes += a.lanes * b.lanes;
#else
  for (int lane = 0; lane < kLanes; ++lane) c.lanes[lane] += a.lanes[lane] * b.lanes[lane];
#endif
  return c;
}
OPSMITH_INLINE float sum(Vector value) { return (value.lanes[0] + value.lanes[2]) + (value.lanes[1] + value.lanes[3]); }

#endif

// Stores kLanes elements, rounded.
template <class Element>
OPSMITH_INLINE void store(Element* to, Vector value) {
  float lanes[kLanes];
  store(lanes, value);
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = round_to<Element>(lanes[lane]);
}

#if defined(OPSMITH_SIMD_AVX512)
OPSMITH_INLINE void store(Float16* to, Vector value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(OPSMITH_SIMD_AVX2)
OPSMITH_INLINE void store(Float16* to, Vector value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(OPSMITH_SIMD_NEON)
OPSMITH_INLINE void store(Float16* to, Vector value) { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
#endif

// Stores 2 * kLanes elements, rounded. Packing two vectors at once halves the shuffles.
template <class Element>
OPSMITH_INLINE void store_two(Element* to, Vector low, Vector high) {
  store(to, low);
  store(to + kLanes, high);
}

// In these, a lane's top half becomes its bfloat16. A NaN becomes all ones, which is one too.
#if defined(OPSMITH_SIMD_AVX512)
OPSMITH_INLINE __m512i round_top_half(Vector value) {
  const __m512i bits = _mm512_castps_si512(value);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  return _mm512_mask_add_epi32(_mm512_set1_epi32(-1), _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q),
                               _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
}
OPSMITH_INLINE void store_two(Bfloat16* to, Vector low, Vector high) {
  const __m512i packed =
      _mm512_packus_epi32(_mm512_srli_epi32(round_top_half(low), 16), _mm512_srli_epi32(round_top_half(high), 16));
  _mm512_storeu_si512(to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
}
#elif defined(OPSMITH_SIMD_AVX2)
OPSMITH_INLINE __m256i round_top_half(Vector value) {
  const __m256i bits = _mm256_castps_si256(value);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  return _mm256_or_si256(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd),
                         _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q)));
}
OPSMITH_INLINE void store_two(Bfloat16* to, Vector low, Vector high) {
  const __m256i packed =
      _mm256_packus_epi32(_mm256_srli_epi32(round_top_half(low), 16), _mm256_srli_epi32(round_top_half(high), 16));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xd8));
}
#endif

// A hint: the address need not be valid. What is wanted within a microsecond or so should go to the first level.
template <int CacheLevel = 2>
OPSMITH_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, 4 - CacheLevel);
#elif defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)
  _mm_prefetch(static_cast<const char*>(address), CacheLevel == 1 ? _MM_HINT_T0 : _MM_HINT_T1);
#endif
}

}  // namespace opsmith::OPSMITH_ISA
