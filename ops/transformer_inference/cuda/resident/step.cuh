// The blocks of a step of a few decoding tokens as one resident kernel.
#pragma once

#include <memory>
#include <span>

#include "cuda/kernels.cuh"

namespace opsmith::inference::resident {

// For any one stack. It keeps its plans for the kinds of step that it has seen last. Not safe from several threads.
class ResidentStep {
 public:
  ResidentStep();
  ~ResidentStep();

  // The floats that `exchange` must hold, for steps of up to so many tokens.
  static int64_t exchange_floats(const Stack& stack, int64_t tokens);

  // Runs `start` and the blocks' jobs. Returns false if the step, the jobs or the GPU do not suit; the general kernels
  // can then start afresh.
  bool try_run(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start,
               std::span<const Job> blocks, float* exchange);

 private:
  struct Plans;
  std::unique_ptr<Plans> plans_;
};

}  // namespace opsmith::inference::resident
