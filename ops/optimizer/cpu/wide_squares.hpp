// A running sum of squares in float64, which costs a CPU little beside reading the values.
#pragma once

#include "common/simd.hpp"

namespace opsmith::OPSMITH_ISA {

// Takes four floats at a time.
class WideSquares {
 public:
#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)
  OPSMITH_INLINE void add(const float* four) {
    const __m256d wide = _mm256_cvtps_pd(_mm_loadu_ps(four));
    _mm256_storeu_pd(sums_, _mm256_fmadd_pd(wide, wide, _mm256_loadu_pd(sums_)));
  }
#elif defined(OPSMITH_SIMD_NEON)
  OPSMITH_INLINE void add(const float* four) {
    for (int at = 0; at < 4; at += 2) {
      const float64x2_t wide = vcvt_f64_f32(vld1_f32(four + at));
      vst1q_f64(sums_ + at, vfmaq_f64(vld1q_f64(sums_ + at), wide, wide));
    }
  }
#else
  OPSMITH_INLINE void add(const float* four) {
    for (int at = 0; at < 4; ++at) sums_[at] += double{four[at]} * four[at];
  }
#endif

  OPSMITH_INLINE double total() const { return (sums_[0] + sums_[1]) + (sums_[2] + sums_[3]); }

 private:
  double sums_[4] = {};
};

}  // namespace opsmith::OPSMITH_ISA
