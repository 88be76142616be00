// Checked calls into the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include "opsmith/error.hpp"

namespace opsmith {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw OpError(status == cudaErrorMemoryAllocation ? OPSMITH_OUT_OF_MEMORY : OPSMITH_FAILED, "CUDA failed while ",
                doing, ": ", cudaGetErrorString(status));
}

}  // namespace opsmith
