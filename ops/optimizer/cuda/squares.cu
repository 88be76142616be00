// Each block owns one of the sums and takes every kSumCount-th chunk, so no addition needs an atomic.
#include "backend.hpp"
#include "common/check.cuh"
#include "common/warp.cuh"
#include "cuda/batch.cuh"
#include "cuda/fetched.cuh"

namespace opsmith::optimizer {
namespace {

struct Gradient {
  Floats array;
  int64_t count;
};

__device__ __forceinline__ double square(double value) { return value * value; }

__device__ void add_to_own_sum(double sum, double* sums) {
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) sums[blockIdx.x] += sum;
}

__device__ __forceinline__ double squares_of_chunk(Floats chunk) {
  constexpr int kRounds = kChunk / (kThreads * kQuad);
  Fetched<kQuad> fetched[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) fetched[round].fetch(chunk, (round * kThreads + threadIdx.x) * kQuad);
  double sum = 0;
#pragma unroll
  for (const Fetched<kQuad>& quad : fetched) {
    float values[kQuad];
    quad.widen_into(values, chunk.type);
    for (const float value : values) sum += square(value);
  }
  return sum;
}

// The same elements in the same order, for a chunk that is short or not aligned.
__device__ __forceinline__ double squares_of_part(Floats chunk, int64_t length) {
  double sum = 0;
  for (int at = threadIdx.x * kQuad; at < kChunk; at += kThreads * kQuad) {
    for (int lane = at; lane < at + kQuad && lane < length; ++lane) sum += square(chunk.get(lane));
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) add_flat(const __grid_constant__ Batch<Gradient> batch, double* sums) {
  double sum = 0;
  for (uint32_t chunk = blockIdx.x; chunk < batch.chunks(); chunk += gridDim.x) {
    const int item = batch.find(chunk);
    const int64_t begin = int64_t{chunk - batch.chunks_before(item)} * kChunk;
    const Floats start = batch.items[item].array + begin;
    const int64_t left = batch.items[item].count - begin;
    const bool aligned = reinterpret_cast<uintptr_t>(start.data) % (kQuad * sizeof(float)) == 0;
    sum += aligned && left >= kChunk ? squares_of_chunk(start) : squares_of_part(start, left);
  }
  add_to_own_sum(sum, sums);
}

__global__ void __launch_bounds__(kThreads)
    add_strided(Gradient gradient, const __grid_constant__ Layout layout, double* sums) {
  double sum = 0;
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < gradient.count; index += gridDim.x * kThreads) {
    sum += square(gradient.array.get(layout.offset(index)));
  }
  add_to_own_sum(sum, sums);
}

}  // namespace

void add_gradient_squares(const Context& context, std::span<const Slot> slots, double* sums) {
  auto* stream = static_cast<cudaStream_t>(context.stream());
  const auto launch = [&](const Batch<Gradient>& batch) {
    add_flat<<<std::min<uint32_t>(batch.chunks(), kSumCount), kThreads, 0, stream>>>(batch, sums);
  };
  Batcher<Gradient, decltype(launch)> batcher(launch);
  for (const Slot& slot : slots) {
    const Gradient gradient{slot.arrays[kGrad], slot.count};
    if (slot.layouts) {
      add_strided<<<kSumCount, kThreads, 0, stream>>>(gradient, slot.layouts->of[kGrad], sums);
    } else if (slot.count > 0) {
      batcher.add(gradient, slot.count);
    }
  }
  batcher.finish();
  check(cudaGetLastError(), "launching the sum of squares");
}

}  // namespace opsmith::optimizer
