// The instructions under simd_lanes.hpp, for each instruction set that has vectors. For `simd_sources` only.
//
// min(a, b) is a < b ? a : b, and max(a, b) is a > b ? a : b, NaN included. Integers compare as signed.
// Nibbles are packed with the first lane lowest; unpacking may leave other bits above each, and packing allows none.
#pragma once

#include "common/simd.hpp"

// MSVC has one type for all of NEON's vectors, so nothing can be overloaded on them.
#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512) || (defined(OPSMITH_SIMD_NEON) && defined(__GNUC__))
#define OPSMITH_HAS_LANES
#endif

namespace opsmith::OPSMITH_ISA::native {

#if defined(OPSMITH_SIMD_AVX512)

#define OPSMITH_MM(name) _mm512_##name
#define OPSMITH_MM_WHOLE(name) _mm512_##name##_si512

using Words = __m512i;
using Flags = __mmask16;

template <int Predicate>
OPSMITH_INLINE Flags compare(Vector a, Vector b) {
  return _mm512_cmp_ps_mask(a, b, Predicate);
}
OPSMITH_INLINE Flags less(Words a, Words b) { return _mm512_cmplt_epi32_mask(a, b); }
OPSMITH_INLINE Vector blend(Flags flags, Vector set, Vector clear) { return _mm512_mask_blend_ps(flags, clear, set); }
template <int Mode>
OPSMITH_INLINE Vector round(Vector a) {
  return _mm512_roundscale_ps(a, Mode | _MM_FROUND_NO_EXC);
}
OPSMITH_INLINE Vector as_floats(Words a) { return _mm512_castsi512_ps(a); }
OPSMITH_INLINE int32_t least(Words a) { return _mm512_reduce_min_epi32(a); }
OPSMITH_INLINE int32_t greatest(Words a) { return _mm512_reduce_max_epi32(a); }
OPSMITH_INLINE Words load_bytes(const uint8_t* from) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
OPSMITH_INLINE void store_bytes(uint8_t* to, Words a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(a));
}
OPSMITH_INLINE Words unpack_nibbles(uint64_t nibbles) {
  const __m128i bytes = _mm_cvtsi64_si128(static_cast<int64_t>(nibbles));
  return _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, _mm_srli_epi64(bytes, 4)));
}
OPSMITH_INLINE uint64_t pack_nibbles(Words a) {
  return static_cast<uint64_t>(_mm_cvtsi128_si64(_mm512_cvtepi64_epi8(_mm512_or_si512(a, _mm512_srli_epi64(a, 28)))));
}

#elif defined(OPSMITH_SIMD_AVX2)

#define OPSMITH_MM(name) _mm256_##name
#define OPSMITH_MM_WHOLE(name) _mm256_##name##_si256

using Words = __m256i;
using Flags = __m256;

template <int Predicate>
OPSMITH_INLINE Flags compare(Vector a, Vector b) {
  return _mm256_cmp_ps(a, b, Predicate);
}
OPSMITH_INLINE Flags less(Words a, Words b) { return _mm256_castsi256_ps(_mm256_cmpgt_epi32(b, a)); }
OPSMITH_INLINE Vector blend(Flags flags, Vector set, Vector clear) { return _mm256_blendv_ps(clear, set, flags); }
template <int Mode>
OPSMITH_INLINE Vector round(Vector a) {
  return _mm256_round_ps(a, Mode | _MM_FROUND_NO_EXC);
}
OPSMITH_INLINE Vector as_floats(Words a) { return _mm256_castsi256_ps(a); }
OPSMITH_INLINE int32_t least(Words a) {
  const __m128i four = _mm_min_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
  const __m128i two = _mm_min_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_min_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}
OPSMITH_INLINE int32_t greatest(Words a) {
  const __m128i four = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
  const __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}
OPSMITH_INLINE Words load_bytes(const uint8_t* from) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}
OPSMITH_INLINE void store_bytes(uint8_t* to, Words a) {
  const __m256i halves = _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to),
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
OPSMITH_INLINE Words unpack_nibbles(uint64_t nibbles) {
  return _mm256_srlv_epi32(_mm256_set1_epi32(static_cast<int>(nibbles)),
                           _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
OPSMITH_INLINE uint64_t pack_nibbles(Words a) {
  const __m256i halves = _mm256_shuffle_epi8(_mm256_or_si256(a, _mm256_srli_epi64(a, 28)), _mm256_set1_epi16(0x0800));
  return static_cast<uint32_t>(
      _mm_cvtsi128_si32(_mm_unpacklo_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1))));
}

#endif

#ifdef OPSMITH_MM

OPSMITH_INLINE Vector add(Vector a, Vector b) { return OPSMITH_MM(add_ps)(a, b); }
OPSMITH_INLINE Vector subtract(Vector a, Vector b) { return OPSMITH_MM(sub_ps)(a, b); }
OPSMITH_INLINE Vector multiply(Vector a, Vector b) { return OPSMITH_MM(mul_ps)(a, b); }
OPSMITH_INLINE Vector divide(Vector a, Vector b) { return OPSMITH_MM(div_ps)(a, b); }
OPSMITH_INLINE Vector min(Vector a, Vector b) { return OPSMITH_MM(min_ps)(a, b); }
OPSMITH_INLINE Vector max(Vector a, Vector b) { return OPSMITH_MM(max_ps)(a, b); }
OPSMITH_INLINE Vector sqrt(Vector a) { return OPSMITH_MM(sqrt_ps)(a); }
OPSMITH_INLINE Vector floor(Vector a) { return round<_MM_FROUND_TO_NEG_INF>(a); }
OPSMITH_INLINE Vector rint(Vector a) { return round<_MM_FROUND_TO_NEAREST_INT>(a); }
OPSMITH_INLINE Vector to_float16(Vector a) {
  return OPSMITH_MM(cvtph_ps)(OPSMITH_MM(cvtps_ph)(a, _MM_FROUND_TO_NEAREST_INT));
}
OPSMITH_INLINE Flags less(Vector a, Vector b) { return compare<_CMP_LT_OQ>(a, b); }
OPSMITH_INLINE Flags at_most(Vector a, Vector b) { return compare<_CMP_LE_OQ>(a, b); }
OPSMITH_INLINE Flags equal(Vector a, Vector b) { return compare<_CMP_EQ_OQ>(a, b); }
OPSMITH_INLINE Words as_words(Vector a) { return OPSMITH_MM_WHOLE(castps)(a); }
OPSMITH_INLINE Words to_integer(Vector a) { return OPSMITH_MM(cvttps_epi32)(a); }
OPSMITH_INLINE Vector to_float(Words a) { return OPSMITH_MM(cvtepi32_ps)(a); }

OPSMITH_INLINE Words splat_word(int32_t word) { return OPSMITH_MM(set1_epi32)(word); }
OPSMITH_INLINE Words load_words(const void* from) { return OPSMITH_MM_WHOLE(loadu)(static_cast<const Words*>(from)); }
OPSMITH_INLINE void store_words(void* to, Words a) { OPSMITH_MM_WHOLE(storeu)(static_cast<Words*>(to), a); }
OPSMITH_INLINE Words add(Words a, Words b) { return OPSMITH_MM(add_epi32)(a, b); }
OPSMITH_INLINE Words subtract(Words a, Words b) { return OPSMITH_MM(sub_epi32)(a, b); }
OPSMITH_INLINE Words multiply(Words a, Words b) { return OPSMITH_MM(mullo_epi32)(a, b); }
OPSMITH_INLINE Words min(Words a, Words b) { return OPSMITH_MM(min_epi32)(a, b); }
OPSMITH_INLINE Words max(Words a, Words b) { return OPSMITH_MM(max_epi32)(a, b); }
OPSMITH_INLINE Words bit_and(Words a, Words b) { return OPSMITH_MM_WHOLE (and)(a, b); }
OPSMITH_INLINE Words bit_or(Words a, Words b) { return OPSMITH_MM_WHOLE(or)(a, b); }
OPSMITH_INLINE Words bit_xor(Words a, Words b) { return OPSMITH_MM_WHOLE(xor)(a, b); }
OPSMITH_INLINE Words shift_left(Words a, int bits) { return OPSMITH_MM(slli_epi32)(a, bits); }
OPSMITH_INLINE Words shift_right(Words a, int bits) { return OPSMITH_MM(srli_epi32)(a, bits); }
OPSMITH_INLINE Words shift_right_signed(Words a, int bits) { return OPSMITH_MM(srai_epi32)(a, bits); }

#undef OPSMITH_MM
#undef OPSMITH_MM_WHOLE

#elif defined(OPSMITH_HAS_LANES)

using Words = int32x4_t;
using Flags = uint32x4_t;

OPSMITH_INLINE Vector blend(Flags flags, Vector set, Vector clear) { return vbslq_f32(flags, set, clear); }
OPSMITH_INLINE Vector add(Vector a, Vector b) { return vaddq_f32(a, b); }
OPSMITH_INLINE Vector subtract(Vector a, Vector b) { return vsubq_f32(a, b); }
OPSMITH_INLINE Vector multiply(Vector a, Vector b) { return vmulq_f32(a, b); }
OPSMITH_INLINE Vector divide(Vector a, Vector b) { return vdivq_f32(a, b); }
OPSMITH_INLINE Vector min(Vector a, Vector b) { return blend(vcltq_f32(a, b), a, b); }
OPSMITH_INLINE Vector max(Vector a, Vector b) { return blend(vcgtq_f32(a, b), a, b); }
OPSMITH_INLINE Vector sqrt(Vector a) { return vsqrtq_f32(a); }
OPSMITH_INLINE Vector floor(Vector a) { return vrndmq_f32(a); }
OPSMITH_INLINE Vector rint(Vector a) { return vrndnq_f32(a); }
OPSMITH_INLINE Vector to_float16(Vector a) { return vcvt_f32_f16(vcvt_f16_f32(a)); }
OPSMITH_INLINE Flags less(Vector a, Vector b) { return vcltq_f32(a, b); }
OPSMITH_INLINE Flags at_most(Vector a, Vector b) { return vcleq_f32(a, b); }
OPSMITH_INLINE Flags equal(Vector a, Vector b) { return vceqq_f32(a, b); }
OPSMITH_INLINE Words as_words(Vector a) { return vreinterpretq_s32_f32(a); }
OPSMITH_INLINE Vector as_floats(Words a) { return vreinterpretq_f32_s32(a); }
OPSMITH_INLINE Words to_integer(Vector a) { return vcvtq_s32_f32(a); }
OPSMITH_INLINE Vector to_float(Words a) { return vcvtq_f32_s32(a); }

// gcc takes the overflow of a signed vector for impossible, so arithmetic is on unsigned ones.
OPSMITH_INLINE uint32x4_t wrapping(Words a) { return vreinterpretq_u32_s32(a); }
OPSMITH_INLINE Words as_words(uint32x4_t a) { return vreinterpretq_s32_u32(a); }

OPSMITH_INLINE Words splat_word(int32_t word) { return vdupq_n_s32(word); }
OPSMITH_INLINE Words load_words(const void* from) {
  return vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(from)));
}
OPSMITH_INLINE void store_words(void* to, Words a) { vst1q_u8(static_cast<uint8_t*>(to), vreinterpretq_u8_s32(a)); }
OPSMITH_INLINE Words add(Words a, Words b) { return as_words(vaddq_u32(wrapping(a), wrapping(b))); }
OPSMITH_INLINE Words subtract(Words a, Words b) { return as_words(vsubq_u32(wrapping(a), wrapping(b))); }
OPSMITH_INLINE Words multiply(Words a, Words b) { return as_words(vmulq_u32(wrapping(a), wrapping(b))); }
OPSMITH_INLINE Words min(Words a, Words b) { return vminq_s32(a, b); }
OPSMITH_INLINE Words max(Words a, Words b) { return vmaxq_s32(a, b); }
OPSMITH_INLINE Words bit_and(Words a, Words b) { return vandq_s32(a, b); }
OPSMITH_INLINE Words bit_or(Words a, Words b) { return vorrq_s32(a, b); }
OPSMITH_INLINE Words bit_xor(Words a, Words b) { return veorq_s32(a, b); }
OPSMITH_INLINE Words shift_left(Words a, int bits) { return vshlq_s32(a, vdupq_n_s32(bits)); }
OPSMITH_INLINE Words shift_right(Words a, int bits) { return as_words(vshlq_u32(wrapping(a), vdupq_n_s32(-bits))); }
OPSMITH_INLINE Words shift_right_signed(Words a, int bits) { return vshlq_s32(a, vdupq_n_s32(-bits)); }
OPSMITH_INLINE Flags less(Words a, Words b) { return vcltq_s32(a, b); }
OPSMITH_INLINE int32_t least(Words a) { return vminvq_s32(a); }
OPSMITH_INLINE int32_t greatest(Words a) { return vmaxvq_s32(a); }

OPSMITH_INLINE Words load_bytes(const uint8_t* from) {
  uint32_t four;
  memcpy(&four, from, sizeof four);
  return as_words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}
OPSMITH_INLINE void store_bytes(uint8_t* to, Words a) {
  const uint16x4_t halves = vmovn_u32(wrapping(a));
  const uint32_t four = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
  memcpy(to, &four, sizeof four);
}
inline constexpr int32_t kNibbleShifts[] = {0, 4, 8, 12};
OPSMITH_INLINE Words unpack_nibbles(uint64_t nibbles) {
  return vshlq_s32(vdupq_n_s32(static_cast<int32_t>(nibbles)), vnegq_s32(vld1q_s32(kNibbleShifts)));
}
OPSMITH_INLINE uint64_t pack_nibbles(Words a) { return vaddvq_u32(vshlq_u32(wrapping(a), vld1q_s32(kNibbleShifts))); }

#endif

}  // namespace opsmith::OPSMITH_ISA::native
