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

  // Leaves the sums of `lanes` neighbouring lanes in `part`.
  __device__ __forceinline__ void share(float2& part, int lanes) const {
    const float2 sums{reduce_lanes(sums_.x, Sum{}, 1, lanes), reduce_lanes(sums_.y, Sum{}, 1, lanes)};
    if (threadIdx.x % lanes == 0) part = sums;
  }

  // Call it after a barrier that follows every `share`.
  template <int Parts>
  __device__ __forceinline__ Moments join(const float2 (&parts)[Parts], const Norm& norm) const {
    float2 sums{};
#pragma unroll
    for (const float2& part : parts) sums = {sums.x + part.x, sums.y + part.y};
    const float offset = norm.centres() ? norm.mean_of(sums.x) : 0.0F;
    const float squares = sums.y - offset * sums.x;
    return {pivot_ + offset, norm.scale(squares < 0.0F ? 0.0F : squares)};
  }

 private:
  float pivot_ = 0;
  float2 sums_{};
};

// The moments of `Tokens` rows of x, found by a whole block of `Warps` warps. Rows past the last repeat it.
template <int Warps, bool Aligned, int Tokens>
__device__ __forceinline__ void find_moments(const Product& job, int64_t first_token, Moments (&moments)[Tokens]) {
  __shared__ __align__(16) float2 parts[Tokens][Warps];
  const int width = static_cast<int>(job.norm.width);
  const auto row_of = [&](int token) { return job.x + min(first_token + token, job.tokens - 1) * width; };
  MomentSums sums[Tokens];
#pragma unroll
  for (int token = 0; token < Tokens; ++token)
    sums[token] = job.norm.centres() ? MomentSums(row_of(token), width) : MomentSums();
  for (int column = threadIdx.x * 4; column < width; column += 4 * Warps * kWarpSize) {
    const int valid = Aligned ? 4 : width - column;
#pragma unroll
    for (int token = 0; token < Tokens; ++token)
      sums[token].add(load_quad<Aligned>(row_of(token) + column, valid), valid);
  }
#pragma unroll
  for (int token = 0; token < Tokens; ++token) sums[token].share(parts[token][threadIdx.x / kWarpSize], kWarpSize);
  __syncthreads();
#pragma unroll
  for (int token = 0; token < Tokens; ++token) moments[token] = sums[token].join(parts[token], job.norm);
}

}  // namespace opsmith::inference
