// A barrier between two groups of warps, the first of which also has barriers of its own.
//
// One bar.sync would do. But compute-sanitizer's racecheck (2025.3) counts each thread's bar.syncs, whatever their
// number, and takes accesses as ordered only once some thread has passed more of them than any before. So the group
// with more barriers passes first, and then lets the other through. That costs some tens of cycles.
#pragma once

#include <cuda_runtime.h>

namespace opsmith {

// It takes the named barriers 2 and 3.
struct SplitBarrier {
  int threads;  // of both groups

  // For the first group.
  __device__ __forceinline__ void sync() const {
    asm volatile("bar.sync 2, %0; bar.arrive 3, %0;" ::"r"(threads) : "memory");
  }

  // For the second, which may do other work between the two.
  __device__ __forceinline__ void arrive() const { asm volatile("bar.arrive 2, %0;" ::"r"(threads) : "memory"); }
  __device__ __forceinline__ void wait() const { asm volatile("bar.sync 3, %0;" ::"r"(threads) : "memory"); }
};

}  // namespace opsmith
