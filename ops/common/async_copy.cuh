// Copies from global to shared memory that bypass the registers (cp.async). On sm_75 they are plain loads and stores.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/ptx.cuh"

namespace opsmith {

constexpr bool has_async_copy(int architecture) { return architecture >= 80; }

// Copies 4, 8 or 16 aligned bytes. If `valid` is false it reads nothing and writes zeros.
template <class Word>
__device__ __forceinline__ void copy_async(Word* to, const Word* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = shared_address(to);
  const int bytes = valid ? sizeof(Word) : 0;
  if constexpr (sizeof(Word) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(sizeof(Word)),
                 "r"(bytes)
                 : "memory");
  }
#else
  *to = valid ? __ldg(from) : Word{};
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes a group of this thread's copies since the last group, even of none.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's last `Pending` groups.
template <int Pending>
__device__ __forceinline__ void wait_for_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

}  // namespace opsmith
