// Each block owns one of the sums and takes every kSumCount-th chunk, so no addition needs an atomic. A thread
// squares its 16 elements of a chunk in float32, and only their sum joins a float64 total.
#include "backend.hpp"
#include "common/check.cuh"
#include "common/warp.cuh"
#include "cuda/batch.cuh"
#include "cuda/fetched.cuh"
#include "cuda/squares.cuh"

namespace opsmith::optimizer {
namespace {

struct Gradient {
  Floats array;
  int64_t count;
};

constexpr int kRounds = kChunk / (kThreads * kQuad);

__device__ void add_to_own_sum(double sum, double* sums) {
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) sums[blockIdx.x] += sum;
}

__device__ __forceinline__ double squares_of_chunk(Floats chunk) {
  Fetched<kQuad> fetched[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) fetched[round].fetch(chunk, (round * kThreads + threadIdx.x) * kQuad);
  float values[kRounds * kQuad];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float quad[kQuad];
    fetched[round].widen_into(quad, chunk.type);
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane) values[round * kQuad + lane] = quad[lane];
  }
  return sum_of_squares(values);
}

// The same elements in the same order, for a chunk that is short, strided or not aligned. element(at) reads one.
template <class Element>
__device__ __forceinline__ double squares_of_part(int64_t length, Element element) {
  float values[kRounds * kQuad];
#pragma unroll
  for (int place = 0; place < kRounds * kQuad; ++place) {
    const int at = (place / kQuad * kThreads + threadIdx.x) * kQuad + place % kQuad;
    values[place] = at < length ? element(at) : 0.0F;
  }
  return sum_of_squares(values);
}

__global__ void __launch_bounds__(kThreads) add_flat(const __grid_constant__ Batch<Gradient> batch, double* sums) {
  double sum = 0;
  for (uint32_t chunk = blockIdx.x; chunk < batch.chunks(); chunk += gridDim.x) {
    const int item = batch.find(chunk);
    const int64_t begin = int64_t{chunk - batch.chunks_before(item)} * kChunk;
    const Floats start = batch.items[item].array + begin;
    const int64_t left = batch.items[item].count - begin;
    const bool aligned = reinterpret_cast<uintptr_t>(start.data) % (kQuad * sizeof(float)) == 0;
    sum += aligned && left >= kChunk ? squares_of_chunk(start)
                                     : squares_of_part(left, [&](int at) { return start.get(at); });
  }
  add_to_own_sum(sum, sums);
}

// Out of line, or its divisions would be unrolled 16 times.
__device__ __noinline__ float element_of(Floats array, const Layout& layout, int64_t index) {
  return array.get(layout.offset(index));
}

__global__ void __launch_bounds__(kThreads)
    add_strided(Gradient gradient, const __grid_constant__ Layout layout, double* sums) {
  double sum = 0;
  for (int64_t begin = int64_t{blockIdx.x} * kChunk; begin < gradient.count; begin += gridDim.x * kChunk) {
    sum +=
        squares_of_part(gradient.count - begin, [&](int at) { return element_of(gradient.array, layout, begin + at); });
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
