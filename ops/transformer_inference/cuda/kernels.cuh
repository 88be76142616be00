// The launchers of the kernels around the blocks.
#pragma once

#include "common/launch.cuh"
#include "stack.hpp"

namespace opsmith::inference {

// What comes before a step's blocks, as one kernel. A job of no tokens, or a fill of no words, does nothing.
struct StepStart {
  struct Fill {
    uint32_t* words = nullptr;
    int64_t count = 0;
    uint32_t value = 0;
  };

  Embedding embedding;
  RopeTable rope;
  RopeTable local_rope;
  Batch batches[Step::kMaxBatches];
  Batch* batches_copy = nullptr;
  Fill fill;
};

void launch_step_start(const Launcher& launcher, const StepStart& job);
void launch_column_gather(const Launcher& launcher, const ColumnGather& job);
void launch_conversion(const Launcher& launcher, const Conversion& job);
void launch_row_gather(const Launcher& launcher, const RowGather& job);
void launch_normalization(const Launcher& launcher, const Normalization& job);
void launch_normed_residual(const Launcher& launcher, const NormedResidual& job);
void launch_soft_cap(const Launcher& launcher, const SoftCap& job);
void launch_sampling(const Launcher& launcher, const Sampling& job);

}  // namespace opsmith::inference
