// A token's experts and their weights, worked out by one warp.
#pragma once

#include "common/warp.cuh"
#include "experts.hpp"

namespace opsmith::inference::moe {

// Up to so many experts, a lane holds four logits.
inline constexpr int kFewExperts = 4 * kWarpSize;

// The sum over this lane and those below it.
__device__ __forceinline__ int scan_lanes(int value) {
#pragma unroll
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, offset);
    if (threadIdx.x % kWarpSize >= offset) value += below;
  }
  return value;
}

__device__ __forceinline__ uint32_t largest_of_lanes(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return reduce_lanes(value, Max{});
#endif
}

// Keys are in the order of their logits, with NaN on top, and 0 is below them all. Adding zero makes one NaN of all
// and one zero of both.
__device__ __forceinline__ uint32_t key_of(float logit) {
  const int bits = __float_as_int(__fadd_rn(logit, 0.0F));
  return bits ^ (bits >> 31 | 0x80000000U);
}

__device__ __forceinline__ float logit_of(uint32_t key) {
  return __uint_as_float(key ^ (~static_cast<int>(key) >> 31 | 0x80000000U));
}

// Lane k has the kth best. Those from `count` on have an expert past the last.
struct Pick {
  int expert = kMaxExperts;
  float weight = 0;
};

// The weights are right if `count` is top_k.
template <int LaneExperts>
__device__ __forceinline__ Pick pick_experts(const Routing& job, int64_t token, int count) {
  const Routes& routes = job.routes;
  const int lane = threadIdx.x % kWarpSize;
  const float* logits = job.logits + token * routes.experts + lane;
  const auto exists = [&](int index) { return index * kWarpSize < routes.experts - lane; };
  uint32_t keys[LaneExperts];
#pragma unroll
  for (int index = 0; index < LaneExperts; ++index)
    keys[index] = __float_as_uint(exists(index) ? logits[index * kWarpSize] : 0.0F);
#pragma unroll
  for (int index = 0; index < LaneExperts; ++index)
    keys[index] = exists(index) ? key_of(__uint_as_float(keys[index])) : 0;

  Pick pick;
  uint32_t own_key = 0;
#pragma unroll 1
  for (int place = 0; place < count; ++place) {
    uint32_t best = 0;
    int best_index = 0;
#pragma unroll
    for (int index = 0; index < LaneExperts; ++index) {
      if (keys[index] > best) best_index = index;
      best = max(best, keys[index]);
    }
    const uint32_t key = largest_of_lanes(best);
    const int expert = ~largest_of_lanes(best == key ? ~(best_index * kWarpSize + lane) : 0);
#pragma unroll
    for (int index = 0; index < LaneExperts; ++index) {
      if (index * kWarpSize == expert - lane) keys[index] = 0;
    }
    if (lane != place) continue;
    pick.expert = expert;
    own_key = key;
  }

  const float largest = logit_of(__shfl_sync(kAllLanes, own_key, 0));
  const auto power = [&](uint32_t key) { return key == 0 ? 0.0F : expf(logit_of(key) - largest); };
  pick.weight = power(own_key);
  float total = pick.weight;
  if (!job.normalizes) {
#pragma unroll
    for (const uint32_t key : keys) total += power(key);
  }
  pick.weight /= reduce_lanes(total, Sum{});
  return pick;
}

}  // namespace opsmith::inference::moe
