// What the kernels of a grouped product are given.
#pragma once

#include "cuda/gemv/problem.cuh"
#include "experts.hpp"

namespace opsmith::inference::moe {

// What the grouped GEMV needs beside the Problem of one group.
struct Groups {
  const int64_t* ends = nullptr;
  int experts = 0;
  int slots = 0;
  gemv::RowChoice input_rows;
  ExpertStrides strides[2];
  bool are_settled = false;  // whether `ends` is known to be written when the kernel starts
};

// What each of a single token's two kernels needs beside its Problem.
struct TokenRoutes {
  Routing routing;           // `slots` receives the chosen experts, and the other routes are not written
  ExpertStrides strides[3];  // the up product's two, and the down product's
  bool is_down = false;
  int expert_stages = 0;  // of the down product
};

// The tables are read once a step, so they are not in the cache.
template <int Count>
__device__ __forceinline__ void prefetch_offsets(const ExpertStrides (&strides)[Count], int experts) {
  constexpr int kLineOffsets = 16;
  const int64_t* table = strides[threadIdx.x % Count].weight_offsets;
  const int expert = threadIdx.x / Count * kLineOffsets;
  if (table != nullptr && expert < experts) prefetch_to_l2(table + expert);
}

OPSMITH_INLINE gemv::RowChoice input_rows_of(const GroupedProjection& job) {
  return {job.x_rows == 1 ? nullptr : job.slot_tokens, static_cast<uint32_t>(job.x_rows - 1)};
}

// For at most `count` groups.
void launch_gemv(const Launcher& launcher, const gemv::Problem& problem, const Groups& groups, int count);

void launch_for_token(const Launcher& launcher, const gemv::Problem& problem, const TokenRoutes& routes);

void launch_fallback(const Launcher& launcher, const GroupedProjection& job);

}  // namespace opsmith::inference::moe
