// The blocks of a cluster, which sm_90 and later have. Elsewhere a block is a cluster of its own.
#pragma once

#include <cuda_runtime.h>

namespace opsmith {

// A barrier for all threads of a cluster of `blocks` blocks.
__device__ __forceinline__ void synchronize_cluster([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
  if (blocks > 1) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
}

// The same place in the shared memory of the cluster's block number `block`.
template <class Value>
__device__ __forceinline__ Value* in_cluster_block(Value* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
#endif
  return own;
}

}  // namespace opsmith
