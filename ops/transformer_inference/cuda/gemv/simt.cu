// GEMV in float32 arithmetic (SIMT), for any storage, width and alignment.
//
// A block takes a few weight rows, and each thread four columns of every 1,024. The first weights are loaded before
// the kernel that makes the input has finished.
#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/gemv/epilogue.cuh"
#include "cuda/gemv/gemv.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSpan = 4 * kThreads;

// The columns that a thread takes: four from each of `Spans` spans.
template <int Spans, bool Aligned>
struct Columns {
  int first;
  int count;

  __device__ __forceinline__ int at(int span) const { return first + span * kSpan; }
  __device__ __forceinline__ int valid(int span) const { return count - at(span); }

  // From each of `Rows` rows, into quads[row * Spans + span]. Rows past `last_row` repeat it, and what lies past a
  // row's end is zero or repeats the row.
  template <class Element, int Quads>
  __device__ __forceinline__ void load(const Element* matrix, int64_t first_row, int64_t last_row,
                                       Quad (&quads)[Quads]) const {
#pragma unroll
    for (int quad = 0; quad < Quads; ++quad) {
      const Element* row = matrix + min(first_row + quad / Spans, last_row) * count;
      const int span = quad % Spans;
      quads[quad] =
          Aligned ? load_quad<true>(row + min(at(span), count - 4), 4) : load_quad<false>(row + at(span), valid(span));
    }
  }

  template <int Quads>
  __device__ __forceinline__ void load(Floats matrix, int64_t first_row, int64_t last_row, Quad (&quads)[Quads]) const {
    with_element(matrix.type, [&](auto element) { load(matrix.as<decltype(element)>(), first_row, last_row, quads); });
  }

  template <int Quads>
  __device__ __forceinline__ void decode(const Linear& linear, int64_t first_row, Quad (&quads)[Quads]) const {
#pragma unroll
    for (int quad = 0; quad < Quads; ++quad) {
      const int64_t row = min(first_row + quad / Spans, linear.rows - 1);
#pragma unroll
      for (int index = 0; index < 4; ++index)
        quads[quad].at[index] = index < valid(quad % Spans) ? linear.decoded(row, at(quad % Spans) + index) : 0.0F;
    }
  }
};

// Holds `Rows` rows by `Spans` spans of weights at once, and takes `Tokens` tokens at a time.
template <int Tokens, int Rows, int Spans, bool Aligned>
__global__ void __launch_bounds__(kThreads, 2) simt_gemv(const __grid_constant__ Product job) {
  __shared__ float partial[kWarps][Tokens][Rows];
  let_next_kernel_start();

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int columns = static_cast<int>(job.linear.columns);
  const int64_t first_row = int64_t{blockIdx.x} * Rows;

  const auto columns_from = [&](int start) {
    return Columns<Spans, Aligned>{start + static_cast<int>(threadIdx.x) * 4, columns};
  };
  Quad weights[Rows * Spans];
  const auto load_weights = [&](int start) {
    if constexpr (!Aligned) {
      if (job.linear.coded()) return columns_from(start).decode(job.linear, first_row, weights);
    }
    columns_from(start).load(job.linear.weight, first_row, job.linear.rows - 1, weights);
  };
  if (job.norm.weight && threadIdx.x * 4 < columns) {
    prefetch_to_l2((job.norm.weight + threadIdx.x * 4).data);
    if (job.norm.centres()) prefetch_to_l2((job.norm.bias + threadIdx.x * 4).data);
  }
  load_weights(0);
  GemvEpilogue output(job, lane < Rows && warp < Tokens ? first_row + lane : job.linear.rows);
  wait_for_earlier_kernels();

  for (int64_t first_token = 0; first_token < job.tokens; first_token += Tokens) {
    output.select_token(job, first_token + warp);
    Moments moments[Tokens] = {};
    if (job.norm.weight) find_moments<kWarps, Aligned>(job, first_token, moments);

    float sums[Tokens][Rows] = {};
    for (int start = 0; start < columns; start += Spans * kSpan) {
      if (start > 0 || (first_token > 0 && columns > Spans * kSpan)) load_weights(start);
      const auto own = columns_from(start);
      Quad inputs[Tokens * Spans];
      own.load(job.x, first_token, job.tokens - 1, inputs);
#pragma unroll
      for (int span = 0; span < Spans; ++span) {
        if (own.valid(span) <= 0) break;
        if (job.norm.weight) {
          const Columns<1, Aligned> one{own.at(span), columns};
          Quad weight[1];
          Quad bias[1] = {};
          one.load(job.norm.weight, 0, 0, weight);
          if (job.norm.centres()) one.load(job.norm.bias, 0, 0, bias);
#pragma unroll
          for (int token = 0; token < Tokens; ++token)
            moments[token].normalize(inputs[token * Spans + span], weight[0], bias[0]);
        }
#pragma unroll
        for (int token = 0; token < Tokens; ++token) {
#pragma unroll
          for (int row = 0; row < Rows; ++row)
            sums[token][row] += weights[row * Spans + span].dot(inputs[token * Spans + span]);
        }
      }
    }

#pragma unroll
    for (int token = 0; token < Tokens; ++token) {
      const float sum = sum_one_each(sums[token]);
      if (lane % (kWarpSize / Rows) == 0) partial[warp][token][lane / (kWarpSize / Rows)] = sum;
    }
    __syncthreads();
    if (output.owned()) {
      float sum = 0;
#pragma unroll
      for (int source = 0; source < kWarps; ++source) sum += partial[source][warp][lane];
      output.store(job, sum);
    }
    if (first_token + Tokens < job.tokens) __syncthreads();
  }
}

template <int Tokens, int Rows, int Spans, bool Aligned = true>
void launch_shape(const Launcher& launcher, const Product& job) {
  launcher.overlapped(simt_gemv<Tokens, Rows, Spans, Aligned>,
                      {static_cast<unsigned>(ceil_div<int64_t>(job.linear.rows, Rows)), kThreads}, job);
}

}  // namespace

void launch_simt_gemv(const Launcher& launcher, const Product& job) {
  const bool aligned = !job.linear.coded() && job.linear.columns % 4 == 0 && job.linear.weight.aligned_to(4) &&
                       is_aligned(job.x, 16) && job.norm.weight.aligned_to(4) && job.norm.bias.aligned_to(4);
  if (!aligned) return launch_shape<4, 4, 1, false>(launcher, job);
  if (job.tokens > 1) return launch_shape<4, 8, 1>(launcher, job);
  if (job.linear.columns <= kSpan) return launch_shape<1, 8, 1>(launcher, job);
  launch_shape<1, 4, 4>(launcher, job);
}

}  // namespace opsmith::inference
