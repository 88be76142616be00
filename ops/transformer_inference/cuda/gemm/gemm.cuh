// The GEMM: projections of many tokens, on tensor cores, for weights of every type, layout and format.
#pragma once

#include "common/launch.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

// Whether the matrices have one layout, a multiple of 8 columns, and lines that start on 16 bytes.
bool suits_gemm(const Matrices& matrices);
// Whether its input and its norm are aligned too.
bool suits_gemm(const Projection& job);

// In floats, for any GPU.
int64_t gemm_workspace(const Matrices& matrices, int64_t tokens);

void launch_gemm(Launcher launcher, const Projection& job, float* room);

}  // namespace opsmith::inference
