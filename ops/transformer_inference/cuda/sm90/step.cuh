// The blocks of a step of one token as one persistent kernel for every 16 layers, on a Hopper GPU.
#pragma once

#include <memory>
#include <span>

#include "cuda/kernels.cuh"

namespace opsmith::inference::sm90 {

// For any one stack. It keeps its plan for as long as the steps are alike. Not safe from several threads.
class PersistentStep {
 public:
  PersistentStep();
  ~PersistentStep();

  // The floats that `exchange` must hold.
  static int64_t exchange_floats(const Stack& stack);

  // Runs `start` and the blocks' jobs. Returns false if the step, the jobs or the GPU do not suit; the general kernels
  // can then start afresh.
  bool try_run(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start,
               std::span<const Job> blocks, float* exchange);

 private:
  struct Plan;
  std::unique_ptr<Plan> plan_;
};

}  // namespace opsmith::inference::sm90
