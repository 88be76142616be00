// Small things that steer the compiler in both GEMM kernels.
#pragma once

#include <cstdint>

#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace opsmith::inference::gemm {

template <int Count, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int index = 0; index < Count; ++index) body(index);
}

// By a whole warp. From sm_90 on, where shared memory starts is read from a slow special register, which the compiler
// would do again in every loop.
__device__ __forceinline__ char* kept_in_register(char* shared) {
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(shared), 0)));
}

}  // namespace opsmith::inference::gemm
