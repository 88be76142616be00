// Runs a Projection on whichever kernel suits it: a GEMV for a few tokens, a GEMM for many.
#pragma once

#include "common/launch.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// `room` holds projection_workspace floats, aligned to 16 bytes, and need not keep anything between jobs. A job with no
// norm and a float32 input may go without, but then takes a GEMV however many tokens it has.
void launch_projection(const Launcher& launcher, const Projection& job, float* room);

// In floats, a multiple of 4. It serves any GPU and any smaller number of tokens.
int64_t projection_workspace(const Matrices& matrices, int64_t tokens);

// The 16-bit type in which the job before a projection with no norm may leave its input, or else float32.
Type narrow_type(const Launcher& launcher, const Linear& linear, int64_t tokens, Type model_type);

}  // namespace opsmith::inference
