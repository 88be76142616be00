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
  // Whether the routes, or the logits below, are known to be written when the kernel starts.
  bool are_settled = false;
  // Optional, of one token and up to kFewExperts. Blocks then find their expert in the logits, and not in `ends`.
  // Unless those are settled, the first block also writes the routes.
  Routing routing;
  // Whether Problem::upcoming is the first of the experts' next matrices, and each group brings its own expert's.
  bool prefetches_experts = false;
  ExpertStrides upcoming_strides;
};

OPSMITH_INLINE gemv::RowChoice input_rows_of(const GroupedProjection& job) {
  return {job.x_rows == 1 ? nullptr : job.slot_tokens, static_cast<uint32_t>(job.x_rows - 1)};
}

// For at most `count` groups.
void launch_gemv(const Launcher& launcher, const gemv::Problem& problem, const Groups& groups, int count);

void launch_fallback(const Launcher& launcher, const GroupedProjection& job);

}  // namespace opsmith::inference::moe
