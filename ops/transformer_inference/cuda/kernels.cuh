// The launchers of the CUDA kernels.
#pragma once

#include "common/launch.cuh"
#include "cuda/attention_plan.hpp"
#include "cuda/upcoming.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// The part of a step's workspace that attention uses. Its history is read from device memory, so that one graph
// serves every position, cache and mask.
struct AttentionState {
  History* history;
  uint32_t* arrivals;  // one for each head of each token, zero between kernels
  float* partials;     // a record for each share of each head of a split attention
};

void launch_attention(const Launcher& launcher, const Attention& job, const AttentionPlan& plan,
                      const AttentionState& state, const Upcoming& upcoming);

// What comes before a step's blocks: x becomes the first residual, and the turns and the words that kernels wait on
// are set.
struct StepStart {
  struct Fill {
    uint32_t* words = nullptr;
    int64_t count = 0;
    uint32_t value = 0;
  };

  Floats x;
  float* residual;
  int64_t count;
  Rotary rotary;
  float* turns;
  int64_t tokens;
  int64_t head_size;
  History history;
  History* history_copy = nullptr;
  Fill fills[2] = {};  // the longer first
};

void launch_step_start(const Launcher& launcher, const StepStart& job);
void launch_conversion(const Launcher& launcher, const float* from, Floats to, int64_t count);
void launch_normalization(const Launcher& launcher, const Normalization& job);
void launch_sampling(const Launcher& launcher, const Sampling& job);

}  // namespace opsmith::inference
