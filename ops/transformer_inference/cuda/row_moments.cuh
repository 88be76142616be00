// A row's mean and variance in one pass, for a product that normalises its own input.
#pragma once

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

struct Moments {
  float mean;
  float scale;

  __device__ __forceinline__ void normalize(Quad& x, const Quad& weight, const Quad& bias) const {
#pragma unroll
    for (int index = 0; index < 4; ++index)
      x.at[index] = (x.at[index] - mean) * scale * weight.at[index] + bias.at[index];
  }
};

__device__ __forceinline__ float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// Sums and squares are taken about a pivot near the mean, so that the variance does not cancel. The median of the
// row's first three values serves: every thread can read it, and one outlier does not move it. An RMSNorm has
// no pivot.
class MomentSums {
 public:
  MomentSums() = default;
  __device__ __forceinline__ MomentSums(const float* row, int width)
      : pivot_(median(row[0], row[width > 1 ? 1 : 0], row[width > 2 ? 2 : 0])) {}

  // Takes in the first `valid` elements.
  __device__ __forceinline__ void add(const Quad& x, int valid) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float offset = index < valid ? x.at[index] - pivot_ : 0.0F;
      sums_.x += offset;
      sums_.y += offset * offset;
    }
  }

  // Of the row that a warp's lanes have taken in between them.
  __device__ __forceinline__ Moments of_warp(const Norm& norm) const {
    const float sum = reduce_lanes(sums_.x, Sum{});
    const float offset = norm.centres() ? norm.mean_of(sum) : 0.0F;
    const float squares = reduce_lanes(sums_.y, Sum{}) - offset * sum;
    return {pivot_ + offset, norm.scale(squares < 0.0F ? 0.0F : squares)};
  }

 private:
  float pivot_ = 0;
  float2 sums_{};
};

}  // namespace opsmith::inference
