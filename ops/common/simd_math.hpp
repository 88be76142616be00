// More arithmetic on simd.hpp's vectors. For `simd_sources` only.
#pragma once

#include "common/simd.hpp"

namespace opsmith::OPSMITH_ISA {

// maximum and minimum give NaN where `b` is NaN. as_exponent makes a float's exponent of each lane's lowest bits.
// store_sums stores each of four vectors' sum, adding in the same order for all four.
#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)

OPSMITH_INLINE void store_sums(float* to, __m256 a, __m256 b, __m256 c, __m256 d) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}

#endif

#if defined(OPSMITH_SIMD_AVX512)

OPSMITH_INLINE Vector add(Vector a, Vector b) { return _mm512_add_ps(a, b); }
OPSMITH_INLINE Vector times(Vector a, Vector b) { return _mm512_mul_ps(a, b); }
OPSMITH_INLINE Vector divide(Vector a, Vector b) { return _mm512_div_ps(a, b); }
OPSMITH_INLINE Vector maximum(Vector a, Vector b) { return _mm512_max_ps(a, b); }
OPSMITH_INLINE Vector minimum(Vector a, Vector b) { return _mm512_min_ps(a, b); }
OPSMITH_INLINE Vector as_exponent(Vector a) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}
OPSMITH_INLINE __m256 add_halves(Vector a) {
  return _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1));
}
OPSMITH_INLINE void store_sums(float* to, Vector a, Vector b, Vector c, Vector d) {
  store_sums(to, add_halves(a), add_halves(b), add_halves(c), add_halves(d));
}

#elif defined(OPSMITH_SIMD_AVX2)

OPSMITH_INLINE Vector add(Vector a, Vector b) { return _mm256_add_ps(a, b); }
OPSMITH_INLINE Vector times(Vector a, Vector b) { return _mm256_mul_ps(a, b); }
OPSMITH_INLINE Vector divide(Vector a, Vector b) { return _mm256_div_ps(a, b); }
OPSMITH_INLINE Vector maximum(Vector a, Vector b) { return _mm256_max_ps(a, b); }
OPSMITH_INLINE Vector minimum(Vector a, Vector b) { return _mm256_min_ps(a, b); }
OPSMITH_INLINE Vector as_exponent(Vector a) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}

#elif defined(OPSMITH_SIMD_NEON)

OPSMITH_INLINE Vector add(Vector a, Vector b) { return vaddq_f32(a, b); }
OPSMITH_INLINE Vector times(Vector a, Vector b) { return vmulq_f32(a, b); }
OPSMITH_INLINE Vector divide(Vector a, Vector b) { return vdivq_f32(a, b); }
OPSMITH_INLINE Vector maximum(Vector a, Vector b) { return vmaxq_f32(a, b); }
OPSMITH_INLINE Vector minimum(Vector a, Vector b) { return vminq_f32(a, b); }
OPSMITH_INLINE Vector as_exponent(Vector a) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23)); }
OPSMITH_INLINE void store_sums(float* to, Vector a, Vector b, Vector c, Vector d) {
  store(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

#else

template <class Operation>
OPSMITH_INLINE Vector in_each_lane(Vector a, Vector b, Operation operation) {
  for (int lane = 0; lane < kLanes; ++lane) a.lanes[lane] = operation(a.lanes[lane], b.lanes[lane]);
  return a;
}
OPSMITH_INLINE Vector add(Vector a, Vector b) {
  return in_each_lane(a, b, [](float x, float y) { return x + y; });
}
OPSMITH_INLINE Vector times(Vector a, Vector b) {
  return in_each_lane(a, b, [](float x, float y) { return x * y; });
}
OPSMITH_INLINE Vector divide(Vector a, Vector b) {
  return in_each_lane(a, b, [](float x, float y) { return x / y; });
}
OPSMITH_INLINE Vector maximum(Vector a, Vector b) {
  return in_each_lane(a, b, [](float x, float y) { return x > y ? x : y; });
}
OPSMITH_INLINE Vector minimum(Vector a, Vector b) {
  return in_each_lane(a, b, [](float x, float y) { return x < y ? x : y; });
}
OPSMITH_INLINE Vector as_exponent(Vector a) {
  return in_each_lane(
      a, a, [](float x, float /*same*/) { return reinterpret_bits<float>(reinterpret_bits<uint32_t>(x) << 23); });
}
OPSMITH_INLINE void store_sums(float* to, Vector a, Vector b, Vector c, Vector d) {
  to[0] = sum(a);
  to[1] = sum(b);
  to[2] = sum(c);
  to[3] = sum(d);
}

#endif

// e^x, to a few units in the last place. It is 0 below -87.7 and infinite above 88.4, and NaN stays NaN.
OPSMITH_INLINE Vector exponential(Vector x) {
  x = minimum(splat(89), maximum(splat(-88), x));
  // x = n ln 2 + rest. Adding this rounds n to an integer, and leaves it in the lowest bits with an exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Vector biased = multiply_add(x, splat(1.442695041F), splat(kRounder));
  const Vector n = add(biased, splat(-kRounder));
  // ln 2 in two parts, of which the first is short enough for its product to be exact.
  const Vector rest = multiply_add(n, splat(-1.428606820e-6F), multiply_add(n, splat(-0x1.62e4p-1F), x));
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
  Vector series = splat(1.0F / 5040);
  for (const float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  return times(series, as_exponent(biased));
}

}  // namespace opsmith::OPSMITH_ISA
