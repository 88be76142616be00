// wgmma: the four warps of a warpgroup multiply 64 rows by 16 columns of weights by 64, 128 or 256 tokens, while their
// threads go on. Warp w has the sums of rows 16w to 16w + 15, laid as mma.sync's are, four for each 8 tokens.
#pragma once

#include "common/floats.hpp"

namespace opsmith::inference::gemm::sm90 {

// An operand in shared memory, in lines of 128 bytes that are swizzled in groups of 8. Adding 1 moves it on 16 bytes.
__device__ __forceinline__ uint64_t descriptor_of(const void* tile) {
  constexpr uint64_t kGroupStride = 1024 / 16;
  constexpr uint64_t kSwizzle128 = 1;
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(tile));
  return (address & 0x3ffff) >> 4 | kGroupStride << 16 | kGroupStride << 32 | kSwizzle128 << 62;
}

// Before a batch of wgmma whose registers other instructions have touched.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most `Pending` committed batches are left.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Waits for all batches. The compiler does not know that they write `sums` late, so this also pins their uses.
template <int Count>
__device__ __forceinline__ void wgmma_finish(float (&sums)[Count]) {
  wgmma_wait<0>();
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define OPSMITH_NAMES_32                                                 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPSMITH_NAMES_64                                                             \
  OPSMITH_NAMES_32                                                                   \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPSMITH_NAMES_128                                                                        \
  OPSMITH_NAMES_64                                                                               \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// NOLINTBEGIN(bugprone-macro-parentheses): every argument is a literal, and some are pasted into names.
#define OPSMITH_SUMS_4(AT) "+f"(sums[AT]), "+f"(sums[AT + 1]), "+f"(sums[AT + 2]), "+f"(sums[AT + 3])
#define OPSMITH_SUMS_16(AT) OPSMITH_SUMS_4(AT), OPSMITH_SUMS_4(AT + 4), OPSMITH_SUMS_4(AT + 8), OPSMITH_SUMS_4(AT + 12)
#define OPSMITH_SUMS_32 OPSMITH_SUMS_16(0), OPSMITH_SUMS_16(16)
#define OPSMITH_SUMS_64 OPSMITH_SUMS_32, OPSMITH_SUMS_16(32), OPSMITH_SUMS_16(48)
#define OPSMITH_SUMS_128 \
  OPSMITH_SUMS_64, OPSMITH_SUMS_16(64), OPSMITH_SUMS_16(80), OPSMITH_SUMS_16(96), OPSMITH_SUMS_16(112)
#define OPSMITH_WGMMA(TOKENS, COUNT, TYPE, OPERANDS, ...)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #TOKENS "k16.f32." TYPE "." TYPE " {" OPSMITH_NAMES_##COUNT \
               "}, " OPERANDS ";"                                                                              \
               : OPSMITH_SUMS_##COUNT                                                                          \
               : __VA_ARGS__)

// sums += weights tokensᵀ, with both in shared memory.
template <class Operand, bool ColumnMajor, int Count>
__device__ __forceinline__ void wgmma(float (&sums)[Count], uint64_t weights, uint64_t tokens) {
#define OPSMITH_EITHER_TYPE(TOKENS, COUNT, OPERANDS)                                                  \
  if constexpr (Count == COUNT && std::is_same_v<Operand, Float16>) {                                 \
    OPSMITH_WGMMA(TOKENS, COUNT, "f16", OPERANDS, "l"(weights), "l"(tokens), "n"(int{ColumnMajor}));  \
  } else if constexpr (Count == COUNT) {                                                              \
    OPSMITH_WGMMA(TOKENS, COUNT, "bf16", OPERANDS, "l"(weights), "l"(tokens), "n"(int{ColumnMajor})); \
  }
  OPSMITH_EITHER_TYPE(64, 32, "%32, %33, 1, 1, 1, %34, 0")
  OPSMITH_EITHER_TYPE(128, 64, "%64, %65, 1, 1, 1, %66, 0")
  OPSMITH_EITHER_TYPE(256, 128, "%128, %129, 1, 1, 1, %130, 0")
#undef OPSMITH_EITHER_TYPE
}

// The same for float16 weights in registers. Without `Adds`, the sums start from zero.
template <bool Adds, int Count>
__device__ __forceinline__ void wgmma(float (&sums)[Count], const uint4& weights, uint64_t tokens) {
#define OPSMITH_FROM_REGISTERS(TOKENS, COUNT, OPERANDS)                                                           \
  if constexpr (Count == COUNT) {                                                                                 \
    OPSMITH_WGMMA(TOKENS, COUNT, "f16", OPERANDS, "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), \
                  "l"(tokens), "n"(int{Adds}));                                                                   \
  }
  OPSMITH_FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, 0")
  OPSMITH_FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, 0")
  OPSMITH_FROM_REGISTERS(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, 0")
#undef OPSMITH_FROM_REGISTERS
}
// NOLINTEND(bugprone-macro-parentheses)

#undef OPSMITH_WGMMA
#undef OPSMITH_SUMS_128
#undef OPSMITH_SUMS_64
#undef OPSMITH_SUMS_32
#undef OPSMITH_SUMS_16
#undef OPSMITH_SUMS_4
#undef OPSMITH_NAMES_128
#undef OPSMITH_NAMES_64
#undef OPSMITH_NAMES_32

}  // namespace opsmith::inference::gemm::sm90
