// GEMV and small GEMM for column-major weights, in float32 arithmetic, for any float type, size and alignment.
//
// Memory holds one column after another. A block owns the outputs of one 32-byte sector of every column, so that even
// a small matrix gives the GPU enough blocks with no split-K between them. Two neighbouring threads read a sector,
// 16 bytes each, and the block's 128 pairs take every 128th column:
//
//               outputs ->  | block 0     | block 1     | ...
//     column 0              | t0    t1    | t0    t1    |
//     column 1              | t2    t3    | t2    t3    |
//
// Inputs are normalised into shared memory a chunk at a time. The pairs' sums are added in a fixed order. The first
// weights are loaded before the kernel that makes the input has finished (programmatic dependent launch, sm_90+).
#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/kernels.cuh"
#include "cuda/product_output.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPairs = kThreads / 2;
constexpr int kChunk = 4 * kThreads;     // columns
constexpr int kLoads = kChunk / kPairs;  // of 16 bytes, for each thread and chunk

// A thread's weights for one chunk. Past the matrix's edges they are zero.
template <class Element>
struct ChunkWeights {
  static constexpr int kRows = 16 / sizeof(Element);
  Packet<Element, kRows> packets[kLoads];

  __device__ __forceinline__ void load(const Linear& linear, int64_t row, int start, bool aligned) {
    const int first = start + static_cast<int>(threadIdx.x) / 2;
    const Element* from = linear.weight.as<Element>() + first * linear.rows + row;
    const auto is_inside = [&](int index, int offset) {
      return first + index * kPairs < linear.columns && row + offset < linear.rows;
    };
    if (aligned) {
#pragma unroll
      for (int index = 0; index < kLoads; ++index) {
        packets[index] = reinterpret_bits<Packet<Element, kRows>>(
            load_streaming<uint4>(is_inside(index, 0), from + index * kPairs * linear.rows));
      }
      return;
    }
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      const auto bits_at = [&](int offset) -> uint32_t {
        using Bits = std::conditional_t<kRows == 4, uint32_t, uint16_t>;
        return is_inside(index, offset) ? reinterpret_bits<Bits>(from[index * kPairs * linear.rows + offset]) : 0;
      };
#pragma unroll
      for (int word = 0; word < 4; ++word)
        packets[index].words[word] = kRows == 4 ? bits_at(word) : bits_at(2 * word) | bits_at(2 * word + 1) << 16;
    }
  }
};

// Each thread brings four columns of each token. Past the row's end they are zero.
template <int Tokens>
__device__ __forceinline__ void stage_inputs(const Product& job, int64_t first_token, int start,
                                             const Moments (&moments)[Tokens], float (&inputs)[Tokens][kChunk]) {
  const int column = start + static_cast<int>(threadIdx.x) * 4;
  const int valid = static_cast<int>(job.linear.columns) - column;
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
    column_product(const __grid_constant__ Product job, bool aligned) {
  constexpr int kRows = ChunkWeights<Element>::kRows;
  __shared__ __align__(16) float inputs[Tokens][kChunk];
  __shared__ float partial[kWarps][Tokens][2 * kRows];
  let_next_kernel_start();

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first_row = int64_t{blockIdx.x} * 2 * kRows;
  const int64_t own_row = first_row + lane % 2 * kRows;
  const int64_t first_token = int64_t{blockIdx.y} * Tokens;
  ChunkWeights<Element> weights;
  weights.load(job.linear, own_row, 0, aligned);
  ProductOutput output(job, lane < 2 * kRows && warp < Tokens ? first_row + lane : job.linear.rows);
  wait_for_earlier_kernels();

  output.select_token(job, first_token + warp);
  Moments moments[Tokens] = {};
  if (job.norm.weight) find_moments<kWarps, false>(job, first_token, moments);

  float sums[Tokens][kRows] = {};
  for (int start = 0; start < job.linear.columns; start += kChunk) {
    if (start > 0) {
      weights.load(job.linear, own_row, start, aligned);
      __syncthreads();
    }
    stage_inputs(job, first_token, start, moments, inputs);
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
#pragma unroll
      for (int token = 0; token < Tokens; ++token) {
        const float x = inputs[token][index * kPairs + threadIdx.x / 2];
#pragma unroll
        for (int row = 0; row < kRows; ++row) sums[token][row] += weights.packets[index][row] * x;
      }
    }
  }

  // A warp's 16 pairs share out the rows of their sums.
  constexpr int kLanesPerRow = kWarpSize / kRows;
#pragma unroll
  for (int token = 0; token < Tokens; ++token) {
    const float sum = sum_one_each(sums[token], 2);
    if (lane % kLanesPerRow < 2) partial[warp][token][lane % 2 * kRows + lane / kLanesPerRow] = sum;
  }
  __syncthreads();
  if (!output.owned()) return;
  float sum = 0;
#pragma unroll
  for (int source = 0; source < kWarps; ++source) sum += partial[source][warp][lane];
  output.store(job, sum);
}

template <class Element, int Tokens>
void launch_shape(const Launcher& launcher, const Product& job) {
  constexpr int64_t kRows = ChunkWeights<Element>::kRows;
  constexpr int64_t kMaxTokens = int64_t{65535} * Tokens;  // a grid's limit along y
  const bool aligned = job.linear.rows % kRows == 0 && job.linear.weight.aligned_to(kRows);
  for (int64_t first = 0; first < job.tokens; first += kMaxTokens) {
    const Product some = job.for_tokens(first, kMaxTokens);
    const dim3 blocks(static_cast<unsigned>(ceil_div(job.linear.rows, 2 * kRows)),
                      static_cast<unsigned>(ceil_div<int64_t>(some.tokens, Tokens)));
    launcher.overlapped(column_product<Element, Tokens>, {blocks, kThreads}, some, aligned);
  }
}

template <class Element>
void launch_typed(const Launcher& launcher, const Product& job) {
  if (job.tokens == 1) return launch_shape<Element, 1>(launcher, job);
  if (job.tokens <= 8) return launch_shape<Element, 4>(launcher, job);
  launch_shape<Element, 8>(launcher, job);
}

}  // namespace

void launch_column_product(const Launcher& launcher, const Product& job) {
  with_element(job.linear.weight.type, [&](auto element) { launch_typed<decltype(element)>(launcher, job); });
}

}  // namespace opsmith::inference
