// Hopper's GEMM. It takes every problem that the portable one takes.
#pragma once

#include "cuda/gemm/problem.cuh"
#include "cuda/sm90/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

// Whether the running code was compiled for sm_90a. PTX for compute_90 has no wgmma.
bool is_available(const Launcher& launcher);

const Clusters& clusters_of(const Launcher& launcher);

// With stream-K, `partial_sums` has handed_bytes for each block of the last wave.
void launch(Launcher launcher, const Problem& problem, const Tiling& tiling, float* partial_sums);

}  // namespace opsmith::inference::gemm::sm90
