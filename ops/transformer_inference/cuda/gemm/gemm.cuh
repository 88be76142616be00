// The GEMM: projections of many tokens, on tensor cores, for weights of every type, layout and format.
#pragma once

#include "cuda/projection.cuh"
#include "experts.hpp"

namespace opsmith::inference {

// Whether the matrices have one layout, a multiple of 8 columns, and lines that start on 16 bytes.
bool suits_gemm(const Matrices& matrices);
// Whether its input and its norm are aligned too.
bool suits_gemm(const Projection& job);

// In floats, for any GPU.
int64_t gemm_workspace(const Matrices& matrices, int64_t tokens);

// Of the surrounding projections, only those that are GEMMs too may be given.
void launch_gemm(const Launcher& launcher, const Projection& job, float* room, const Surroundings& surroundings);

// The grouped GEMM, for many slots an expert. It needs what suits_gemm does, of every expert.
bool suits_grouped_gemm(const GroupedProjection& job);

// In floats, a multiple of 4. It serves any GPU and any smaller number of slots.
int64_t grouped_gemm_workspace(const ExpertMatrices& matrices, int64_t slots);

// `room` is aligned to 16 bytes. `model_type` is as in Surroundings; beside 16-bit weights their own type serves too.
void launch_grouped_gemm(const Launcher& launcher, const GroupedProjection& job, float* room, Type model_type);

}  // namespace opsmith::inference
