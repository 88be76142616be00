// GEMV for column-major weights, in float32 arithmetic, for any float type, size and alignment.
//
// Memory holds one column after another. A block owns the outputs of 64 bytes of each column. Four neighbouring threads
// read those, 16 bytes each, and the block's 64 such groups take every 64th column:
//
//               outputs ->  | block 0           | block 1           | ...
//     column 0              | t0  t1  t2  t3    | t0  t1  t2  t3    |
//     column 1              | t4  t5  t6  t7    | t4  t5  t6  t7    |
//
// Inputs are normalised into shared memory a chunk at a time, and the groups' sums are added in a fixed order. From
// sm_90 on, a matrix with too few outputs to fill the GPU is also cut along its columns, among the blocks of a cluster
// (split-K), and the first weights are loaded while the kernel before still runs (programmatic dependent launch).
#include <algorithm>
#include <bit>

#include "common/cluster.cuh"
#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/gemv/epilogue.cuh"
#include "cuda/gemv/gemv.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kGroupLanes = 4;
constexpr int kGroups = kThreads / kGroupLanes;
constexpr int kLoads = 8;                 // of 16 bytes, for each thread and chunk
constexpr int kChunk = kLoads * kGroups;  // columns
constexpr int kMaxSplits = 4;

struct Tiling {
  int splits;
  int split_columns;
  bool aligned;  // whether every column starts on 16 bytes
};

// A thread's weights for the chunk that starts at column `start`. From `end` on and past the last row they are zero.
template <class Element>
struct ChunkWeights {
  static constexpr int kRows = 16 / sizeof(Element);
  Packet<Element, kRows> packets[kLoads];

  __device__ __forceinline__ void load(const Linear& linear, int64_t row, int start, int end, bool aligned) {
    const int first = start + static_cast<int>(threadIdx.x) / kGroupLanes;
    const Element* from = linear.weight.as<Element>() + first * linear.rows + row;
    const auto is_inside = [&](int index, int offset) {
      return first + index * kGroups < end && row + offset < linear.rows;
    };
    if (aligned) {
#pragma unroll
      for (int index = 0; index < kLoads; ++index) {
        packets[index] = reinterpret_bits<Packet<Element, kRows>>(
            load_streaming<uint4>(is_inside(index, 0), from + index * kGroups * linear.rows));
      }
      return;
    }
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      const auto bits_at = [&](int offset) -> uint32_t {
        using Bits = std::conditional_t<kRows == 4, uint32_t, uint16_t>;
        return is_inside(index, offset) ? reinterpret_bits<Bits>(from[index * kGroups * linear.rows + offset]) : 0;
      };
#pragma unroll
      for (int word = 0; word < 4; ++word)
        packets[index].words[word] = kRows == 4 ? bits_at(word) : bits_at(2 * word) | bits_at(2 * word + 1) << 16;
    }
  }
};

// A thread brings four columns of each token. From `end` on they are zero.
template <int Tokens>
__device__ __forceinline__ void stage_inputs(const Product& job, int64_t first_token, int start, int end,
                                             const Moments (&moments)[Tokens], float (&inputs)[Tokens][kChunk]) {
  if (threadIdx.x * 4 >= kChunk) return;
  const int column = start + static_cast<int>(threadIdx.x) * 4;
  const int valid = end - column;
  const Quad weight = job.norm.weight ? load_quad<false>(job.norm.weight, column, valid) : Quad{};
  const Quad bias = job.norm.centres() ? load_quad<false>(job.norm.bias, column, valid) : Quad{};
#pragma unroll
  for (int token = 0; token < Tokens; ++token) {
    Quad x = load_quad<false>(job.x + min(first_token + token, job.tokens - 1) * job.linear.columns + column, valid);
    if (job.norm.weight) moments[token].normalize(x, weight, bias);
    store_quad<true>({inputs[token]}, threadIdx.x * 4, 4, x);
  }
}

template <class Element, int Tokens>
__global__ void __launch_bounds__(kThreads, Tokens < 8 ? 2 : 1)
    column_major_gemv(const __grid_constant__ Product job, const Tiling tiling) {
  constexpr int kRows = ChunkWeights<Element>::kRows;
  constexpr int kBlockRows = kGroupLanes * kRows;
  __shared__ __align__(16) float inputs[Tokens][kChunk];
  __shared__ float of_warps[kWarps][Tokens][kBlockRows];
  __shared__ float of_splits[kMaxSplits][Tokens][kBlockRows];
  let_next_kernel_start();

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int split = blockIdx.x % tiling.splits;
  const int begin = split * tiling.split_columns;
  const int end = min(begin + tiling.split_columns, static_cast<int>(job.linear.columns));
  const int64_t first_row = int64_t{blockIdx.x / tiling.splits} * kBlockRows;
  const int64_t own_row = first_row + lane % kGroupLanes * kRows;
  const int64_t first_token = int64_t{blockIdx.y} * Tokens;
  if (const int column = begin + threadIdx.x * 16; job.norm.weight && column < end) {
    prefetch_to_l2((job.norm.weight + column).data);
    if (job.norm.centres()) prefetch_to_l2((job.norm.bias + column).data);
  }
  ChunkWeights<Element> weights;
  weights.load(job.linear, own_row, begin, end, tiling.aligned);
  const bool adds_up = lane < kBlockRows && warp < Tokens;
  GemvEpilogue output(job, adds_up && split == 0 ? first_row + lane : job.linear.rows);
  // A block's shared memory may be written only once it has started.
  synchronize_cluster(tiling.splits);
  wait_for_earlier_kernels();

  output.select_token(job, first_token + warp);
  Moments moments[Tokens] = {};
  if (job.norm.weight) find_moments<kWarps, false>(job, first_token, moments);

  float sums[Tokens][kRows] = {};
  for (int start = begin; start < end; start += kChunk) {
    if (start > begin) {
      weights.load(job.linear, own_row, start, end, tiling.aligned);
      __syncthreads();
    }
    stage_inputs(job, first_token, start, end, moments, inputs);
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
#pragma unroll
      for (int token = 0; token < Tokens; ++token) {
        const float x = inputs[token][index * kGroups + threadIdx.x / kGroupLanes];
#pragma unroll
        for (int row = 0; row < kRows; ++row) sums[token][row] += weights.packets[index][row] * x;
      }
    }
  }

  // A warp's eight groups share out the rows of their sums.
  constexpr int kLanesPerRow = kWarpSize / kRows;
#pragma unroll
  for (int token = 0; token < Tokens; ++token) {
    const float sum = sum_one_each(sums[token], kGroupLanes);
    if (lane % kLanesPerRow < kGroupLanes)
      of_warps[warp][token][lane % kGroupLanes * kRows + lane / kLanesPerRow] = sum;
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int source = 0; source < kWarps; ++source) sum += adds_up ? of_warps[source][warp][lane] : 0.0F;
  if (tiling.splits > 1) {
    if (adds_up && split > 0) *in_cluster_block(&of_splits[split][warp][lane], 0) = sum;
    synchronize_cluster(tiling.splits);
    for (int source = 1; output.owned() && source < tiling.splits; ++source) sum += of_splits[source][warp][lane];
  }
  if (output.owned()) output.store(job, sum);
}

// As many splits as the GPU runs at once, so long as each has half a chunk.
int splits_for(const Launcher& launcher, int64_t blocks, int64_t columns) {
  if (launcher.gpu.architecture < 90) return 1;
  const int64_t wanted = std::min(2 * launcher.gpu.multiprocessors / blocks, columns / (kChunk / 2));
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp<int64_t>(wanted, 1, kMaxSplits))));
}

template <class Element, int Tokens>
void launch_shape(const Launcher& launcher, const Product& job) {
  constexpr int64_t kRows = ChunkWeights<Element>::kRows;
  constexpr int64_t kMaxTokens = int64_t{65535} * Tokens;  // a grid's limit along y
  const Linear& linear = job.linear;
  const int64_t row_blocks = ceil_div(linear.rows, kGroupLanes * kRows);
  const int splits = splits_for(launcher, row_blocks * ceil_div<int64_t>(job.tokens, Tokens), linear.columns);
  const Tiling tiling{splits, static_cast<int>(ceil_div<int64_t>(linear.columns, splits * kGroups) * kGroups),
                      linear.rows % kRows == 0 && linear.weight.aligned_to(kRows)};
  for (int64_t first = 0; first < job.tokens; first += kMaxTokens) {
    const Product some = job.for_tokens(first, kMaxTokens);
    const dim3 blocks(static_cast<unsigned>(row_blocks * splits),
                      static_cast<unsigned>(ceil_div<int64_t>(some.tokens, Tokens)));
    launcher.overlapped(column_major_gemv<Element, Tokens>, {blocks, kThreads, 0, static_cast<unsigned>(splits)}, some,
                        tiling);
  }
}

template <class Element>
void launch_typed(const Launcher& launcher, const Product& job) {
  if (job.tokens == 1) return launch_shape<Element, 1>(launcher, job);
  if (job.tokens == 2) return launch_shape<Element, 2>(launcher, job);
  if (job.tokens <= 8) return launch_shape<Element, 4>(launcher, job);
  launch_shape<Element, 8>(launcher, job);
}

}  // namespace

void launch_column_major_gemv(const Launcher& launcher, const Product& job) {
  with_element(job.linear.weight.type, [&](auto element) { launch_typed<decltype(element)>(launcher, job); });
}

}  // namespace opsmith::inference
