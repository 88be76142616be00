// The GEMM: projections of many tokens, on tensor cores, for weights of every type, layout and format.
#pragma once

#include "cuda/projection.cuh"

namespace opsmith::inference {

// Whether the matrices have one layout, a multiple of 8 columns, and lines that start on 16 bytes.
bool suits_gemm(const Matrices& matrices);
// Whether its input and its norm are aligned too.
bool suits_gemm(const Projection& job);

// In floats, for any GPU.
int64_t gemm_workspace(const Matrices& matrices, int64_t tokens);

// Of the surrounding projections, only those that are GEMMs too may be given.
void launch_gemm(Launcher launcher, const Projection& job, float* room, const Surroundings& surroundings);

}  // namespace opsmith::inference
