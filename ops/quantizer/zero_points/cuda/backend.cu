// Quantizing is done once, so these kernels are plain float32 ones.
#include <algorithm>

#include "common/check.cuh"
#include "zero_points/jobs.hpp"

namespace opsmith::quant {
namespace {

constexpr int kSearchThreads = 64;

// A thread has a group. Its values, and then its codes, lie in a column of shared memory.
__global__ void __launch_bounds__(kSearchThreads) search_ranges(const __grid_constant__ RangeSearch job) {
  __shared__ uint32_t held[kMaxZeroPointGroup][kSearchThreads];
  const Grid& grid = job.source.grid;
  for (int64_t group = int64_t{blockIdx.x} * kSearchThreads + threadIdx.x; group < grid.rows * grid.groups;
       group += int64_t{gridDim.x} * kSearchThreads) {
    const int64_t row = group / grid.groups;
    const int64_t begin = (group - row * grid.groups) * grid.group_size;
    const auto count = static_cast<int>(min(grid.group_size, grid.columns - begin));
    for (int index = 0; index < count; ++index) held[index][threadIdx.x] = bits_of(job.weight(row, begin + index));
    const auto value = [&](int index) { return float_of(held[index][threadIdx.x]); };
    const auto put = [&](int index, uint32_t code) { held[index][threadIdx.x] = code; };
    job.words[group] = job.encode_group(job.tries_present_ranges ? job.words[group] : 0U, begin, count, value, put);
    job.pack(row, begin, count, &held[0][threadIdx.x], kSearchThreads);
  }
}

// GEMM: a block has a tile of 64 x 64 sums and a thread 4 x 4 of them. The operands pass through shared memory, 32
// terms at a time, and the next ones are loaded into registers meanwhile.
constexpr int kTile = Gemm::kTile;
constexpr int kSide = 4;
constexpr int kGemmThreads = kTile * kTile / (kSide * kSide);
constexpr int kDepth = 32;
constexpr int kLoads = kTile * kDepth / kGemmThreads;

struct alignas(16) Staged {
  float at[kDepth][kTile + kSide];
};

// A thread's share of an operand's tile. Neighbouring threads read along the contiguous axis.
class Fetcher {
 public:
  __device__ Fetcher(const Gemm::Operand& operand, int64_t first, int64_t depth)
      : operand_(operand), first_(first), depth_(depth) {}

  __device__ void fetch(int64_t first_term) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int64_t index = first_ + index_of(load);
      const int64_t term = first_term + term_of(load);
      const bool is_inside = index < operand_.count && term < depth_;
      values_[load] = is_inside ? operand_.data[index * operand_.stride + term * operand_.depth_stride] : 0.0F;
    }
  }

  __device__ void stage(Staged& to) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) to.at[term_of(load)][index_of(load)] = values_[load];
  }

 private:
  __device__ static int place_of(int load) { return load * kGemmThreads + static_cast<int>(threadIdx.x); }
  __device__ int index_of(int load) const {
    return operand_.stride == 1 ? place_of(load) % kTile : place_of(load) / kDepth;
  }
  __device__ int term_of(int load) const {
    return operand_.stride == 1 ? place_of(load) / kTile : place_of(load) % kDepth;
  }

  const Gemm::Operand& operand_;
  int64_t first_;
  int64_t depth_;
  float values_[kLoads];
};

__global__ void __launch_bounds__(kGemmThreads) multiply_tiles(const __grid_constant__ Gemm job) {
  if (job.is_lower && blockIdx.x > blockIdx.y) return;
  __shared__ Staged staged_a, staged_b;
  const int64_t first_row = int64_t{blockIdx.y} * kTile;
  const int64_t first_column = int64_t{blockIdx.x} * kTile;
  const int row = threadIdx.x / (kTile / kSide) * kSide;
  const int column = threadIdx.x % (kTile / kSide) * kSide;
  Fetcher a(job.a, first_row, job.depth);
  Fetcher b(job.b, first_column, job.depth);
  float sums[kSide][kSide] = {};
  a.fetch(0);
  b.fetch(0);
  for (int64_t first_term = 0; first_term < job.depth; first_term += kDepth) {
    a.stage(staged_a);
    b.stage(staged_b);
    __syncthreads();
    a.fetch(first_term + kDepth);
    b.fetch(first_term + kDepth);
#pragma unroll 8
    for (int term = 0; term < kDepth; ++term) {
      const float4 left = *reinterpret_cast<const float4*>(&staged_a.at[term][row]);
      const float4 right = *reinterpret_cast<const float4*>(&staged_b.at[term][column]);
      const float down[] = {left.x, left.y, left.z, left.w};
      const float across[] = {right.x, right.y, right.z, right.w};
#pragma unroll
      for (int cell = 0; cell < kSide * kSide; ++cell) {
        float& sum = sums[cell / kSide][cell % kSide];
        sum = fmaf(down[cell / kSide], across[cell % kSide], sum);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int cell = 0; cell < kSide * kSide; ++cell) {
    const int64_t i = first_row + row + cell / kSide;
    const int64_t j = first_column + column + cell % kSide;
    if (i < job.a.count && j < job.b.count) job.put(i, j, sums[cell / kSide][cell % kSide]);
  }
}

// There are a few thousand indices at most, so a block is one warp, which spreads them over the multiprocessors.
constexpr int kIndexThreads = 32;

template <class Job>
__global__ void __launch_bounds__(kIndexThreads) for_each_index(const __grid_constant__ Job job, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kIndexThreads + threadIdx.x;
  if (index < count) job(index);
}

cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream()); }

unsigned blocks_of(int64_t count, int64_t each) {
  return static_cast<unsigned>(std::min<int64_t>(ceil_div(count, each), INT32_MAX));
}

}  // namespace

void run(const Context& context, const RangeSearch& job) {
  const int64_t groups = job.source.grid.rows * job.source.grid.groups;
  search_ranges<<<blocks_of(groups, kSearchThreads), kSearchThreads, 0, stream_of(context)>>>(job);
  check(cudaGetLastError(), "launching the search for ranges");
}

void run(const Context& context, const Gemm& job) {
  const dim3 tiles(blocks_of(job.b.count, kTile), blocks_of(job.a.count, kTile));
  multiply_tiles<<<tiles, kGemmThreads, 0, stream_of(context)>>>(job);
  check(cudaGetLastError(), "launching a product");
}

void run(const Context& context, const IndexedJob& job, int64_t count) {
  std::visit(
      [&](const auto& each) {
        for_each_index<<<blocks_of(count, kIndexThreads), kIndexThreads, 0, stream_of(context)>>>(each, count);
      },
      job);
  check(cudaGetLastError(), "launching a step of GPTQ");
}

}  // namespace opsmith::quant
