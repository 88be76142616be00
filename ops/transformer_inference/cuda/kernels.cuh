// The launchers of the CUDA kernels.
#pragma once

#include "common/launch.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// Whether launch_tensor_core_product can do the job. launch_plain_product can do any.
bool suits_tensor_cores(const Launcher& launcher, const Product& job);
void launch_tensor_core_product(const Launcher& launcher, const Product& job);
void launch_plain_product(const Launcher& launcher, const Product& job);

// The most blocks that a split attention uses in all, and for one head of one token.
inline constexpr int64_t kMostSplitBlocks = 512;
inline constexpr int64_t kMostSplits = 32;

// The part of a step's workspace that attention uses. Its history is read from device memory, so that one graph
// serves every position, cache and mask.
struct AttentionState {
  History* history;
  uint32_t* arrivals;  // one for each head of each token, zero between kernels
  float* partials;     // head_size + 2 for each block of a split attention
};

// How a step's attention is launched. Equal plans give equal launches.
struct AttentionPlan {
  Type cache_type;
  int lanes_per_key;  // 0 for the kernel that takes any head size
  int splits;

  bool operator==(const AttentionPlan&) const = default;
};

AttentionPlan plan_attention(const Launcher& launcher, const History& history, int64_t tokens, int64_t heads,
                             int64_t head_size);
void launch_attention(const Launcher& launcher, const Attention& job, const AttentionPlan& plan,
                      const AttentionState& state);

// Converts x into the first residual, stores the history, and clears `heads` arrival counts.
void launch_step_start(const Launcher& launcher, Floats x, float* residual, int64_t count, const History& history,
                       const AttentionState& state, int64_t heads);
void launch_conversion(const Launcher& launcher, const float* from, Floats to, int64_t count);
void launch_normalization(const Launcher& launcher, const Normalization& job);
void launch_narrowing(const Launcher& launcher, const Narrowing& job);
void launch_sampling(const Launcher& launcher, const Sampling& job);

}  // namespace opsmith::inference
