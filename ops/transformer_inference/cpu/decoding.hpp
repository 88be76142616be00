// Turns quantized weights into vectors of floats: with AVX2 or AVX-512, only the small floats. For kernels.cpp only.
#pragma once

#include "common/simd.hpp"
#include "cpu/kernels.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::Coding;
using inference::kRun;

// Decoding reads nothing outside its run, and gives values in units of unit_of(coding). Work that neighbouring vectors
// share is done once if their loop is unrolled.

OPSMITH_INLINE int32_t word_at(const uint8_t* bytes) {
  int32_t word;
  memcpy(&word, bytes, sizeof word);
  return word;
}

#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512) || defined(OPSMITH_SIMD_NEON)

// A small float becomes a float16 by moving its bits, as in value_of. That leaves it too small by a power of two.
constexpr float unit_of(Coding coding) {
  return coding == Coding::kFp8 ? 0x1p8F : coding == Coding::kFp6 ? 0x1p12F : 1;
}
inline constexpr int16_t kFp8Bits = static_cast<int16_t>(0xbf80);
inline constexpr int16_t kFp6Bits = static_cast<int16_t>(0x9f00);

// How each 6-bit code of a run gets to the top of 16 bits: the two bytes that hold it, and what to multiply them by.
// The first 16 codes are picked from the run's first 16 bytes, and the others from its last 16.
struct SixBitPlaces {
  uint8_t bytes[2 * kRun];
  int16_t factors[kRun];
};

inline constexpr SixBitPlaces kSixBitPlaces = [] {
  SixBitPlaces places{};
  for (int code = 0; code < kRun; ++code) {
    const int bit = code * 6 - code / 16 * 64;
    places.bytes[2 * code] = static_cast<uint8_t>(bit / 8);
    places.bytes[2 * code + 1] = static_cast<uint8_t>((bit + 5) / 8);
    places.factors[code] = static_cast<int16_t>(1 << (10 - bit % 8));
  }
  return places;
}();

#endif

#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)

OPSMITH_INLINE __m128i load_16_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
OPSMITH_INLINE __m256i load_32_bytes(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// The 16 codes from `first` on, as float16.
template <Coding Codes>
OPSMITH_INLINE __m256i as_float16(const uint8_t* run, int64_t first) {
  if constexpr (Codes == Coding::kFp8) {
    const __m256i codes = _mm256_cvtepi8_epi16(load_16_bytes(run + first));
    return _mm256_and_si256(_mm256_slli_epi16(codes, 7), _mm256_set1_epi16(kFp8Bits));
  } else {
    const __m256i bytes = _mm256_broadcastsi128_si256(load_16_bytes(run + first / 2));
    const __m256i pairs = _mm256_shuffle_epi8(bytes, load_32_bytes(kSixBitPlaces.bytes + 2 * first));
    const __m256i tops = _mm256_mullo_epi16(pairs, load_32_bytes(kSixBitPlaces.factors + first));
    return _mm256_and_si256(_mm256_srai_epi16(tops, 2), _mm256_set1_epi16(kFp6Bits));
  }
}

#endif

#if defined(OPSMITH_SIMD_AVX512)

template <Coding Codes>
OPSMITH_INLINE Vector decode(const uint8_t* run, int64_t index) {
  return _mm512_cvtph_ps(as_float16<Codes>(run, index * 16));
}

#elif defined(OPSMITH_SIMD_AVX2)

template <Coding Codes>
OPSMITH_INLINE Vector decode(const uint8_t* run, int64_t index) {
  const __m256i both = as_float16<Codes>(run, index / 2 * 16);
  return _mm256_cvtph_ps(index % 2 == 0 ? _mm256_castsi256_si128(both) : _mm256_extracti128_si256(both, 1));
}

#elif defined(OPSMITH_SIMD_NEON)

// The 8 codes from `first` on, as 16-bit integers or as float16.
template <Coding Codes>
OPSMITH_INLINE int16x8_t as_16_bits(const uint8_t* run, int64_t first) {
  if constexpr (Codes == Coding::kInt8) {
    return vmovl_s8(vreinterpret_s8_u8(vld1_u8(run + first)));
  } else if constexpr (Codes == Coding::kInt4) {
    static constexpr int8_t kShifts[] = {4, 0, 4, 0, 4, 0, 4, 0};
    const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(word_at(run + first / 2)));
    return vmovl_s8(vshr_n_s8(vshl_s8(vzip1_s8(bytes, bytes), vld1_s8(kShifts)), 4));
  } else if constexpr (Codes == Coding::kFp8) {
    return vandq_s16(vshll_n_s8(vreinterpret_s8_u8(vld1_u8(run + first)), 7), vdupq_n_s16(kFp8Bits));
  } else {
    const uint8x16_t pairs = vqtbl1q_u8(vld1q_u8(run + first / 16 * 8), vld1q_u8(kSixBitPlaces.bytes + 2 * first));
    const int16x8_t tops = vmulq_s16(vreinterpretq_s16_u8(pairs), vld1q_s16(kSixBitPlaces.factors + first));
    return vandq_s16(vshrq_n_s16(tops, 2), vdupq_n_s16(kFp6Bits));
  }
}

template <Coding Codes>
OPSMITH_INLINE Vector decode(const uint8_t* run, int64_t index) {
  const int16x8_t both = as_16_bits<Codes>(run, index / 2 * 8);
  const int16x4_t half = index % 2 == 0 ? vget_low_s16(both) : vget_high_s16(both);
  if constexpr (Codes == Coding::kInt8 || Codes == Coding::kInt4) {
    return vcvtq_f32_s32(vmovl_s16(half));
  } else {
    return vcvt_f32_f16(vreinterpret_f16_s16(half));
  }
}

#else

constexpr float unit_of(Coding coding) { return coding == Coding::kInt4 ? 0x1p-4F : 1; }

// A sign, an exponent and a mantissa. Read as if it were normal, a subnormal is half way to the least normal.
template <int ExponentBits>
OPSMITH_INLINE float small_float(int32_t byte) {
  constexpr uint32_t kBias = (1U << (ExponentBits - 1)) - 1;
  constexpr float kLeastNormal = 2.0F / (1U << kBias);
  const auto bits = static_cast<uint32_t>(byte);
  const auto normal = reinterpret_bits<float>(((bits & 0x7fU) << (16 + ExponentBits)) + ((127 - kBias) << 23));
  const float subnormal = 2 * normal - kLeastNormal;
  return reinterpret_bits<float>(reinterpret_bits<uint32_t>(subnormal < normal ? subnormal : normal) |
                                 (bits & 0x80000000U));
}

// A whole run at once, since a loop of that length is one that compilers vectorise.
template <Coding Codes>
OPSMITH_OUT_OF_LINE void decode_run(const uint8_t* __restrict run, float* __restrict values) {
  // Each code goes to the top of a signed byte.
  uint8_t tops[kRun];
  if constexpr (Codes == Coding::kInt4) {
    for (int64_t byte = 0; byte < kRun / 2; ++byte) {
      tops[2 * byte] = static_cast<uint8_t>(run[byte] << 4U);
      tops[2 * byte + 1] = run[byte] & 0xf0U;
    }
  } else if constexpr (Codes == Coding::kFp6) {
    for (int64_t four = 0; four < kRun / 4; ++four) {
      const uint32_t bits = static_cast<uint32_t>(four == 0 ? word_at(run) : word_at(run + 3 * four - 1) >> 8);
      const uint32_t spread =
          (bits << 2U & 0xfcU) | (bits << 4U & 0xfc00U) | (bits << 6U & 0xfc0000U) | (bits << 8U & 0xfc000000U);
      memcpy(tops + 4 * four, &spread, sizeof spread);
    }
  } else {
    memcpy(tops, run, kRun);
  }
  for (int64_t code = 0; code < kRun; ++code) {
    const auto top = static_cast<int8_t>(tops[code]);
    if constexpr (Codes == Coding::kInt8 || Codes == Coding::kInt4) {
      values[code] = static_cast<float>(top);
    } else {
      values[code] = small_float<Codes == Coding::kFp8 ? 4 : 3>(top);
    }
  }
}

#endif

}  // namespace opsmith::OPSMITH_ISA
