// Before a LayerNorm's product, or an RMSNorm's of many tokens, a kernel of its own norms the inputs and lays them out
// once, and the product's blocks only copy them. They lie by group of tokens, slice and line.
#pragma once

#include "common/launch.cuh"
#include "cuda/gemv/streamed/inputs.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference::streamed {

// A block takes a token.
template <class Stored>
__global__ void __launch_bounds__(kThreads)
    prologue(const __grid_constant__ Projection job, const __grid_constant__ Tiling tiling, LineSlice* laid_out) {
  using Operand = typename Stored::Operand;
  __shared__ __align__(16) float2 moment_parts[kWarps];
  let_next_kernel_start();
  const Norm& norm = job.norm;
  const auto columns = static_cast<int>(job.matrices.columns());
  const int slices = ceil_div(columns, kSliceColumns);
  const float* row = job.x.as<float>() + int64_t{blockIdx.x} * columns;
  const int token = tiling.tokens().remainder(blockIdx.x);
  LineSlice* line = laid_out + (int64_t{tiling.tokens().quotient(blockIdx.x)} * slices << tiling.lines.shift) +
                    tiling.line_tokens.quotient(token);
  Octet weight = load_octet(norm.weight, threadIdx.x * 8, columns);
  Octet bias = load_octet(norm.bias, threadIdx.x * 8, columns);
  wait_for_earlier_kernels();

  constexpr int kTogether = 4;
  Moments moments{};
  for (int first = 0; first < columns; first += kTogether * kThreads * 8) {
    Octet x[kTogether];
#pragma unroll
    for (int index = 0; index < kTogether; ++index) {
      const int column = first + (index * kThreads + threadIdx.x) * 8;
      x[index] = {load_quad_if(column < columns, row + column), load_quad_if(column < columns, row + column + 4)};
    }
    if (first == 0) {
      MomentSums sums = norm.centres() ? MomentSums(row, columns) : MomentSums();
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const int valid = columns - (index * kThreads + threadIdx.x) * 8;
        sums.add(x[index].low, valid);
        sums.add(x[index].high, valid);
      }
      for (int column = (kTogether * 2 * kThreads + threadIdx.x) * 4; column < columns; column += kThreads * 4)
        sums.add(load_quad<true>(row + column, 4), 4);
      sums.share(moment_parts[threadIdx.x / kWarpSize], kWarpSize);
      __syncthreads();
      moments = sums.join(moment_parts, norm);
    }
#pragma unroll
    for (int index = 0; index < kTogether; ++index) {
      const int start = first + index * kThreads * 8;
      if (start >= columns) break;
      const int column = start + threadIdx.x * 8;
      if (start > 0) {
        weight = load_octet(norm.weight, column, columns);
        bias = load_octet(norm.bias, column, columns);
      }
      moments.normalize(x[index].low, weight.low, bias.low);
      moments.normalize(x[index].high, weight.high, bias.high);
      const Float16Range range = x[index].template range<Stored>();
      if (column / kSliceColumns >= slices) continue;
      LineSlice& own = line[column / kSliceColumns << tiling.lines.shift];
      const int octet = threadIdx.x % kSliceOctets;
      const bool alone = tiling.line_tokens.shift == 0;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Quad quad = x[index].template for_instruction<Stored>(which);
        uint4& operand = own.operand<Stored>(octet, which);
        if (alone) {
          operand = split<Operand>(quad, range.scale);
        } else {
          (token % 2 == 0 ? operand.x : operand.y) = rounded_pair<Operand>(quad, 0, range);
          (token % 2 == 0 ? operand.z : operand.w) = rounded_pair<Operand>(quad, 2, range);
        }
      }
      if (octet < 2 && (alone || octet == token % 2)) own.unscales[octet] = range.unscale * Stored::kUnit;
    }
  }
}

// Starts to copy `count` slices of lines into shared memory.
__device__ __forceinline__ void start_copy(const LineSlice* from, int count, LineSlice* to) {
  for (int piece = threadIdx.x; piece < count * static_cast<int>(sizeof(LineSlice) / sizeof(uint4));
       piece += kThreads) {
    const uint4* source = reinterpret_cast<const uint4*>(from) + piece;
    uint4* target = reinterpret_cast<uint4*>(to) + piece;
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(target))),
        "l"(source)
        : "memory");
#else
    *target = *source;
#endif
  }
}

__device__ __forceinline__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace opsmith::inference::streamed
