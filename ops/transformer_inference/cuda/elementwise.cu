// The kernels around the blocks: the embedding and RoPE's tables, conversions, gathers, norms and the soft cap.
#include <algorithm>

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/kernels.cuh"

namespace opsmith::inference {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRowThreads = 1024;

// For a kernel that strides over its items.
Grid grid_for(const Launcher& launcher, int64_t items) {
  return {
      static_cast<unsigned>(std::min<int64_t>(ceil_div<int64_t>(items, kThreads), 16 * launcher.gpu.multiprocessors)),
      kThreads};
}

template <class Body>
__device__ __forceinline__ void for_each_item(int64_t items, Body body) {
  for (int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x; item < items; item += int64_t{gridDim.x} * kThreads)
    body(item);
}

// A block takes kThreads columns of a token at a time.
__device__ __forceinline__ void embed(const Embedding& job) {
  const auto pieces = static_cast<unsigned>(ceil_div<int64_t>(job.width, kThreads));
  for (int64_t piece = blockIdx.x; piece < job.tokens * pieces; piece += gridDim.x) {
    const int64_t token = piece / pieces;
    const int64_t column = piece % pieces * kThreads + threadIdx.x;
    if (column >= job.width) continue;
    job.out[token * job.width + column] = job.value(token, job.row_of(token), column);
  }
}

// The last blocks take the first items.
__device__ __forceinline__ void fill_table(const RopeTable& job) {
  const int64_t pairs = job.size / 2;
  for (int64_t item = int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x; item < job.tokens * pairs;
       item += int64_t{gridDim.x} * kThreads) {
    job.fill(item / pairs, item % pairs);
  }
}

__global__ void start_step(const __grid_constant__ StepStart job) {
  for_each_item(job.fill.count, [&](int64_t index) { job.fill.words[index] = job.fill.value; });
  // A small step's parts go to different blocks, so that their latencies overlap.
  if (job.batches_copy != nullptr && blockIdx.x == gridDim.x / 2 && threadIdx.x == 0) {
#pragma unroll
    for (int index = 0; index < Step::kMaxBatches; ++index) job.batches_copy[index] = job.batches[index];
  }
  embed(job.embedding);
  fill_table(job.rope);
  fill_table(job.local_rope);
}

__global__ void convert(const Conversion job) {
  for_each_item(job.count, [&](int64_t index) { job.to.set(index, job.from[index]); });
}

__global__ void soft_cap(const SoftCap job) {
  for_each_item(job.count, [&](int64_t index) { job.apply(index); });
}

__global__ void gather_rows(const RowGather job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  for_each_item(job.row_count * job.width, [&](int64_t index) {
    job.to[index] = job.from[job.rows[index / job.width] * job.width + index % job.width];
  });
}

// Blocks (token, 0), (token, 1), ... share a row's columns. Each finds the whole row's moments for itself.
__global__ void gather_columns(const ColumnGather job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int columns = static_cast<int>(job.columns);
  const float* row = job.x + int64_t{blockIdx.x} * columns;
  const auto sum_of = [&](auto term) {
    float sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x; column < columns; column += kThreads) sum += term(row[column]);
    return reduce_block(sum, Sum{});
  };
  const Norm& norm = job.norm;
  const float mean = norm.centres() ? norm.mean_of(sum_of([](float x) { return x; })) : 0.0F;
  const float scale = norm.weight ? norm.scale(sum_of([&](float x) { return (x - mean) * (x - mean); })) : 1.0F;
  for (int column = blockIdx.y * kThreads + threadIdx.x; column < columns; column += gridDim.y * kThreads) {
    const int64_t source = job.source_of(column);
    float value = row[source];
    if (norm.weight) value = (value - mean) * scale * norm.gain(source);
    job.store(blockIdx.x, column, norm.centres() ? value + norm.bias.get(source) : value);
  }
}

// LayerNorm or RMSNorm, a block a row. A thread reads back only what it wrote itself.
template <bool Aligned>
__global__ void normalize(Normalization job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int width = static_cast<int>(job.norm.width);
  const int64_t start = int64_t{blockIdx.x} * width;
  const Floats row{job.row_for(blockIdx.x)};
  const auto for_each_quad = [&](auto body) {
    for (int column = threadIdx.x * 4; column < width; column += kThreads * 4) {
      body(load_quad<Aligned>(row, column, width - column), column, width - column);
    }
  };

  float sum = 0;
  for_each_quad([&](Quad x, int column, int valid) {
    if (job.delta) {
      x.add(load_quad<Aligned>(job.delta, start + column, valid));
      store_quad<Aligned>(row, column, valid, x);
    }
    sum += x.sum();
  });
  const float mean = job.norm.centres() ? job.norm.mean_of(reduce_block(sum, Sum{})) : 0.0F;
  float squares = 0;
  for_each_quad([&](const Quad& x, int, int valid) {
#pragma unroll
    for (int index = 0; index < 4; ++index)
      squares += index < valid ? (x.at[index] - mean) * (x.at[index] - mean) : 0.0F;
  });
  const float scale = job.norm.scale(reduce_block(squares, Sum{}));
  for_each_quad([&](Quad x, int column, int valid) {
    const Quad weight = load_quad<Aligned>(job.norm.weight, column, valid);
    const Quad bias = job.norm.centres() ? load_quad<Aligned>(job.norm.bias, column, valid) : Quad{};
#pragma unroll
    for (int index = 0; index < 4; ++index)
      x.at[index] = (x.at[index] - mean) * scale * (job.norm.offset + weight.at[index]) + bias.at[index];
    store_quad<Aligned>(job.out, start + column, valid, x);
  });
}

// A block a row, and a thread four columns at a time. Its first four stay in registers, so a row of up to 4,096 costs
// one wait for memory.
template <bool Aligned>
__global__ void __launch_bounds__(kMaxRowThreads) add_normed(const NormedResidual job) {
  let_next_kernel_start();
  const int width = static_cast<int>(job.norm.width);
  const int64_t start = int64_t{blockIdx.x} * width;
  const int own = threadIdx.x * 4;
  const int step = blockDim.x * 4;
  const auto weights_at = [&](int column) { return load_quad<Aligned>(job.norm.weight, column, width - column); };
  const auto quad_at = [&](const float* rows, int column) {
    return load_quad<Aligned>(rows + start + column, width - column);
  };
  Quad weights = weights_at(own);
  wait_for_earlier_kernels();
  Quad x = quad_at(job.x, own);
  Quad sums = quad_at(job.residual, own);
  float squares = x.dot(x);
  for (int column = own + step; column < width; column += step) {
    const Quad more = quad_at(job.x, column);
    squares += more.dot(more);
  }
  const float scale = job.scale * job.norm.scale(reduce_block(squares, Sum{}));
  for (int column = own; column < width; column += step) {
    if (column > own) {
      weights = weights_at(column);
      x = quad_at(job.x, column);
      sums = quad_at(job.residual, column);
    }
#pragma unroll
    for (int index = 0; index < 4; ++index)
      sums.at[index] += x.at[index] * scale * (job.norm.offset + weights.at[index]);
    store_quad<Aligned>({job.out}, start + column, width - column, sums);
  }
}

}  // namespace

void launch_step_start(const Launcher& launcher, const StepStart& job) {
  constexpr int64_t kWordsEach = 8;
  const int64_t items = std::max(job.embedding.tokens * job.embedding.width + job.rope.tokens * job.rope.size,
                                 job.fill.count / kWordsEach);
  launcher.launch(start_step, grid_for(launcher, items), job);
}

void launch_column_gather(const Launcher& launcher, const ColumnGather& job) {
  const int64_t splits =
      std::clamp<int64_t>(launcher.gpu.multiprocessors / job.tokens, 1, ceil_div<int64_t>(job.columns, kThreads));
  launcher.overlapped(gather_columns,
                      {dim3(static_cast<unsigned>(job.tokens), static_cast<unsigned>(splits)), kThreads}, job);
}

void launch_conversion(const Launcher& launcher, const Conversion& job) {
  launcher.launch(convert, grid_for(launcher, job.count), job);
}

void launch_soft_cap(const Launcher& launcher, const SoftCap& job) {
  launcher.launch(soft_cap, grid_for(launcher, job.count), job);
}

void launch_normed_residual(const Launcher& launcher, const NormedResidual& job) {
  const bool aligned = job.norm.width % 4 == 0 && job.norm.weight.aligned_to(4) && is_aligned(job.x, 16) &&
                       is_aligned(job.residual, 16) && is_aligned(job.out, 16);
  const int64_t threads =
      std::min<int64_t>(ceil_div<int64_t>(job.norm.width, 4 * kWarpSize) * kWarpSize, kMaxRowThreads);
  // It asks for shared memory as the products around it do, so that they can share a multiprocessor.
  const Grid grid{
      .blocks = static_cast<unsigned>(job.tokens), .threads = static_cast<unsigned>(threads), .shared_percent = 100};
  launcher.overlapped(aligned ? add_normed<true> : add_normed<false>, grid, job);
}

void launch_row_gather(const Launcher& launcher, const RowGather& job) {
  launcher.overlapped(gather_rows, grid_for(launcher, job.row_count * job.width), job);
}

void launch_normalization(const Launcher& launcher, const Normalization& job) {
  const bool aligned = job.norm.width % 4 == 0 && is_aligned(job.residual, 16) && job.delta.aligned_to(4) &&
                       job.norm.weight.aligned_to(4) && job.norm.bias.aligned_to(4) && job.out.aligned_to(4);
  launcher.overlapped(aligned ? normalize<true> : normalize<false>, {static_cast<unsigned>(job.tokens), kThreads}, job);
}

}  // namespace opsmith::inference
