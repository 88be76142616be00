// Runs a Projection on whichever kernel suits it: a GEMV for a few tokens, a GEMM for many.
#pragma once

#include "common/launch.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// What a projection may know of its step.
struct Surroundings {
  Type model_type = Type::kFloat32;  // what inputs and decoded weights are rounded to, if the job allows it
  // Optional; the last projection and the next. They have the same room, which nothing between them writes.
  const Projection* before = nullptr;
  const Projection* after = nullptr;
};

// `room` holds projection_workspace floats, aligned to 16 bytes. A job with a float32 input may go without, but then
// reads its weights once for every four tokens.
void launch_projection(const Launcher& launcher, const Projection& job, float* room, const Surroundings& surroundings);

// In floats, a multiple of 4. It serves any GPU and any smaller number of tokens.
int64_t projection_workspace(const Matrices& matrices, int64_t tokens);

// The 16-bit type in which the job before a projection with no norm may leave its input, or else float32.
Type narrow_type(const Launcher& launcher, const Linear& linear, int64_t tokens, Type model_type);

}  // namespace opsmith::inference
