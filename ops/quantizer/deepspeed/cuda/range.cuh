// A group's range, gathered from the threads that share the group.
#pragma once

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "deepspeed/jobs.hpp"

namespace opsmith::deepspeed {

// NaN if either is.
struct Greater {
  __device__ __forceinline__ float operator()(float one, float other) const {
#if __CUDA_ARCH__ >= 800
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(one), "f"(other));
    return result;
#else
    return one > other || isnan(one) ? one : other;
#endif
  }
};

__device__ __forceinline__ void widen_range(Range& range, float value) {
  range = {fminf(range.low, value), Greater{}(range.high, value)};
}

// The range of value_at(0) to value_at(length - 1), for a block that has a group to itself. Also a barrier.
template <class ValueAt>
__device__ __forceinline__ Range range_in_block(int64_t length, ValueAt value_at) {
  Range range;
  for (int64_t at = threadIdx.x; at < length; at += blockDim.x) widen_range(range, value_at(at));
  return {-reduce_block(-range.low, Greater{}, -INFINITY), reduce_block(range.high, Greater{}, -INFINITY)};
}

inline constexpr int kMostThreads = 1024;

// For kernels whose blocks take one group after another.
inline Grid block_for_each(const Groups& groups) {
  constexpr int64_t kMostBlocks = 1 << 16;
  constexpr int64_t kValuesPerWarp = 8 * kWarpSize;
  const int64_t threads = (groups.length / kValuesPerWarp + 1) * kWarpSize;
  return {static_cast<unsigned>(groups.count < kMostBlocks ? groups.count : kMostBlocks),
          static_cast<unsigned>(threads < kMostThreads ? threads : kMostThreads)};
}

}  // namespace opsmith::deepspeed
