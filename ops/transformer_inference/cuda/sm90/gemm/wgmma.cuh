// wgmma: the four warps of a warpgroup multiply 64 rows by 16 columns of weights by up to 256 tokens, while their
// threads go on. Warp w has the sums of rows 16w to 16w + 15, laid as mma.sync's are, four for each 8 tokens.
#pragma once

#include "common/floats.hpp"
#include "common/ptx.cuh"

namespace opsmith::inference::gemm::sm90 {

// An operand in shared memory, in lines of 128 bytes that are swizzled in groups of 8.
__device__ __forceinline__ uint64_t descriptor_of(const void* tile) {
  constexpr uint64_t kGroupStride = 1024 / 16;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t address = shared_address(tile);
  return (address & 0x3ffff) >> 4 | kGroupStride << 16 | kGroupStride << 32 | kSwizzle128 << 62;
}

// The same operand, `vectors` times 16 bytes on.
__device__ __forceinline__ uint64_t advanced(uint64_t descriptor, uint32_t vectors) {
  return descriptor >> 32 << 32 | static_cast<uint32_t>(descriptor) + vectors;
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
template <int Tokens, int Count>
__device__ __forceinline__ void wgmma_finish(float (&sums)[Count]) {
  wgmma_wait<0>();
#pragma unroll
  for (int index = 0; index < Tokens / 2; ++index) asm volatile("" : "+f"(sums[index])::"memory");
}

// An instruction names each of its sums.
// NOLINTBEGIN(bugprone-macro-parentheses): every argument is a literal, and some are pasted into names.
#define OPSMITH_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OPSMITH_NAMES_64 \
  OPSMITH_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPSMITH_NAMES_96 \
  OPSMITH_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OPSMITH_NAMES_128 \
  OPSMITH_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPSMITH_NAMES_160 \
  OPSMITH_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define OPSMITH_NAMES_192 \
  OPSMITH_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define OPSMITH_NAMES_224 \
  OPSMITH_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define OPSMITH_NAMES_256 \
  OPSMITH_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OPSMITH_FOUR(AT) "+f"(sums[AT]), "+f"(sums[AT + 1]), "+f"(sums[AT + 2]), "+f"(sums[AT + 3])
#define OPSMITH_SIXTEEN(AT) OPSMITH_FOUR(AT), OPSMITH_FOUR(AT + 4), OPSMITH_FOUR(AT + 8), OPSMITH_FOUR(AT + 12)
#define OPSMITH_SUMS_32 OPSMITH_SIXTEEN(0)
#define OPSMITH_SUMS_64 OPSMITH_SUMS_32, OPSMITH_SIXTEEN(16)
#define OPSMITH_SUMS_96 OPSMITH_SUMS_64, OPSMITH_SIXTEEN(32)
#define OPSMITH_SUMS_128 OPSMITH_SUMS_96, OPSMITH_SIXTEEN(48)
#define OPSMITH_SUMS_160 OPSMITH_SUMS_128, OPSMITH_SIXTEEN(64)
#define OPSMITH_SUMS_192 OPSMITH_SUMS_160, OPSMITH_SIXTEEN(80)
#define OPSMITH_SUMS_224 OPSMITH_SUMS_192, OPSMITH_SIXTEEN(96)
#define OPSMITH_SUMS_256 OPSMITH_SUMS_224, OPSMITH_SIXTEEN(112)
#define OPSMITH_WGMMA_OF(TYPE, TOKENS, OPERANDS, ...)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #TOKENS "k16.f32." TYPE "." TYPE " {" OPSMITH_NAMES_##TOKENS \
               "}, " OPERANDS ";"                                                                               \
               : OPSMITH_SUMS_##TOKENS                                                                          \
               : __VA_ARGS__)
#define OPSMITH_WGMMA(TOKENS, OPERANDS, ...)                            \
  if constexpr (Tokens == TOKENS && std::is_same_v<Operand, Float16>) { \
    OPSMITH_WGMMA_OF("f16", TOKENS, OPERANDS, __VA_ARGS__);             \
  } else if constexpr (Tokens == TOKENS) {                              \
    OPSMITH_WGMMA_OF("bf16", TOKENS, OPERANDS, __VA_ARGS__);            \
  }
// Each width, and the names of the operands that follow its sums.
#define OPSMITH_EACH_WIDTH(ONE)                    \
  ONE(32, "%16", "%17", "%18", "%19", "%20")       \
  ONE(64, "%32", "%33", "%34", "%35", "%36")       \
  ONE(96, "%48", "%49", "%50", "%51", "%52")       \
  ONE(128, "%64", "%65", "%66", "%67", "%68")      \
  ONE(160, "%80", "%81", "%82", "%83", "%84")      \
  ONE(192, "%96", "%97", "%98", "%99", "%100")     \
  ONE(224, "%112", "%113", "%114", "%115", "%116") \
  ONE(256, "%128", "%129", "%130", "%131", "%132")

// The first Tokens / 2 sums += weights tokensᵀ, with both in shared memory.
template <class Operand, int Tokens, bool ColumnMajor, int Count>
__device__ __forceinline__ void wgmma(float (&sums)[Count], uint64_t weights, uint64_t tokens) {
#define OPSMITH_ONE(TOKENS, A, B, C, D, E) \
  OPSMITH_WGMMA(TOKENS, A ", " B ", 1, 1, 1, " C ", 0", "l"(weights), "l"(tokens), "n"(int{ColumnMajor}))
  OPSMITH_EACH_WIDTH(OPSMITH_ONE)
#undef OPSMITH_ONE
}

// The same for weights in registers.
template <class Operand, int Tokens, int Count>
__device__ __forceinline__ void wgmma(float (&sums)[Count], const uint4& weights, uint64_t tokens) {
#define OPSMITH_ONE(TOKENS, A, B, C, D, E)                                                                 \
  OPSMITH_WGMMA(TOKENS, "{" A ", " B ", " C ", " D "}, " E ", 1, 1, 1, 0", "r"(weights.x), "r"(weights.y), \
                "r"(weights.z), "r"(weights.w), "l"(tokens))
  OPSMITH_EACH_WIDTH(OPSMITH_ONE)
#undef OPSMITH_ONE
}
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace opsmith::inference::gemm::sm90
