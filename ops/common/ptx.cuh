// Small helpers for kernels that use inline PTX.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace opsmith {

// The 32-bit address that instructions on shared memory take.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// (word & mask) ^ flips in one instruction. With two constants, the compiler would use two.
__device__ __forceinline__ uint32_t masked_xor(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

}  // namespace opsmith
