// A step of one token as one kernel for every 16 layers, on a Hopper GPU.
#pragma once

#include "cuda/kernels.cuh"
#include "stack.hpp"

namespace opsmith::inference::persistent {

// The floats that it needs from WorkspaceLayout::backend on. None for a stack that it cannot run.
int64_t workspace_floats(const Stack& stack);

// Takes x to the last residual. Returns false if the step, the stack or the GPU does not suit; the general kernels can
// then start afresh.
bool try_step(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start);

}  // namespace opsmith::inference::persistent
