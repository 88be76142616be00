// Small-batch products in float32 arithmetic, for any type, width and alignment.
//
// A block takes a few weight rows, and each thread four columns of every 1,024. The first weights are loaded before
// the kernel that makes the input has finished.
#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/kernels.cuh"
#include "cuda/product_output.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSpan = 4 * kThreads;

// The sum over the warp of values[lane / (32 / Count)]. Each exchange halves the values that a lane carries.
template <int Count>
__device__ __forceinline__ float sum_one_each(const float (&values)[Count], int offset = kWarpSize / 2) {
  if constexpr (Count == 1) {
    return reduce_lanes(values[0], Sum{}, 1, 2 * offset);
  } else {
    const bool upper = (threadIdx.x & offset) != 0;
    float kept[Count / 2];
#pragma unroll
    for (int index = 0; index < Count / 2; ++index) {
      const float low = values[index];
      const float high = values[index + Count / 2];
      kept[index] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, offset);
    }
    return sum_one_each(kept, offset / 2);
  }
}

// The mean and the scale of one row, found by one warp.
template <bool Aligned>
__device__ __forceinline__ float2 row_moments(const Norm& norm, const float* row) {
  const int width = static_cast<int>(norm.width);
  const auto over_row = [&](auto term) {
    constexpr int kStride = 4 * kWarpSize;
    float total = 0;
    for (int start = threadIdx.x % kWarpSize * 4; start < width; start += 4 * kStride) {
#pragma unroll
      for (int column = start; column < start + 4 * kStride; column += kStride) {
        total += term(load_quad<Aligned>(row + column, width - column), width - column);
      }
    }
    return reduce_lanes(total, Sum{});
  };
  const float mean = over_row([](const Quad& x, int) { return x.sum(); }) / width;
  return {mean, norm.scale(over_row([&](const Quad& x, int valid) { return x.squares_about(mean, valid); }))};
}

// Holds `Rows` rows by `Spans` spans of weights at once, and takes `Tokens` tokens at a time.
template <int Tokens, int Rows, int Spans, bool Aligned>
__global__ void __launch_bounds__(kThreads, 2) plain_product(const __grid_constant__ Product job) {
  __shared__ float2 moments[Tokens];
  __shared__ float partial[kWarps][Tokens][Rows];
  let_next_kernel_start();

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int columns = static_cast<int>(job.linear.columns);
  const int64_t first_row = int64_t{blockIdx.x} * Rows;

  Quad weights[Spans][Rows];
  const auto load_weights = [&](int start) {
    with_element(job.linear.weight.type, [&](auto element) {
#pragma unroll
      for (int span = 0; span < Spans; ++span) {
        const int column = start + span * kSpan + threadIdx.x * 4;
#pragma unroll
        for (int row = 0; row < Rows; ++row) {
          weights[span][row] =
              load_quad<Aligned>(job.linear.weight.as<decltype(element)>() + (first_row + row) * columns + column,
                                 first_row + row < job.linear.rows ? columns - column : 0);
        }
      }
    });
  };
  if (job.norm.weight && threadIdx.x * 4 < columns) {
    prefetch_to_l2((job.norm.weight + threadIdx.x * 4).data);
    prefetch_to_l2((job.norm.bias + threadIdx.x * 4).data);
  }
  load_weights(0);
  ProductOutput output(job, lane < Rows && warp < Tokens ? first_row + lane : job.linear.rows);
  wait_for_earlier_kernels();

  for (int64_t first_token = 0; first_token < job.tokens; first_token += Tokens) {
    output.select_token(job, first_token + warp);
    if (job.norm.weight) {
      if (warp < Tokens && first_token + warp < job.tokens) {
        const float2 found = row_moments<Aligned>(job.norm, job.x.as<float>() + (first_token + warp) * columns);
        if (lane == 0) moments[warp] = found;
      }
      __syncthreads();
    }

    float sums[Tokens][Rows] = {};
    for (int start = 0; start < columns; start += Spans * kSpan) {
      if (start > 0 || (first_token > 0 && columns > Spans * kSpan)) load_weights(start);
      const int first_column = start + threadIdx.x * 4;
      Quad inputs[Spans][Tokens];
      with_element(job.x.type, [&](auto element) {
#pragma unroll
        for (int span = 0; span < Spans; ++span) {
          const int column = first_column + span * kSpan;
#pragma unroll
          for (int token = 0; token < Tokens; ++token) {
            inputs[span][token] =
                load_quad<Aligned>(job.x.as<decltype(element)>() + (first_token + token) * columns + column,
                                   first_token + token < job.tokens ? columns - column : 0);
          }
        }
      });
#pragma unroll
      for (int span = 0; span < Spans; ++span) {
        if (job.norm.weight) {
          const int column = first_column + span * kSpan;
          const Quad weight = load_quad<Aligned>(job.norm.weight, column, columns - column);
          const Quad bias = load_quad<Aligned>(job.norm.bias, column, columns - column);
#pragma unroll
          for (int token = 0; token < Tokens; ++token) {
            const float2 found = first_token + token < job.tokens ? moments[token] : float2{};
#pragma unroll
            for (int index = 0; index < 4; ++index) {
              float& x = inputs[span][token].at[index];
              x = (x - found.x) * found.y * weight.at[index] + bias.at[index];
            }
          }
        }
#pragma unroll
        for (int token = 0; token < Tokens; ++token) {
#pragma unroll
          for (int row = 0; row < Rows; ++row) {
#pragma unroll
            for (int index = 0; index < 4; ++index)
              sums[token][row] += weights[span][row].at[index] * inputs[span][token].at[index];
          }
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
  launcher.overlapped(plain_product<Tokens, Rows, Spans, Aligned>,
                      {static_cast<unsigned>(ceil_div<int64_t>(job.linear.rows, Rows)), kThreads}, job);
}

}  // namespace

void launch_plain_product(const Launcher& launcher, const Product& job) {
  const bool aligned = job.linear.columns % 4 == 0 && job.linear.weight.aligned_to(4) && job.x.aligned_to(4) &&
                       job.norm.weight.aligned_to(4) && job.norm.bias.aligned_to(4);
  if (!aligned) return launch_shape<4, 4, 1, false>(launcher, job);
  if (job.tokens > 1) return launch_shape<4, 8, 1>(launcher, job);
  if (job.linear.columns <= kSpan) return launch_shape<1, 8, 1>(launcher, job);
  launch_shape<1, 4, 4>(launcher, job);
}

}  // namespace opsmith::inference
