// The GEMV: out = epilogue(W prologue(x)) for up to 32 tokens, in the time that it takes to read W once.
//
// A block's producer warps stream its weights, as they are stored, through a ring of slots in shared memory. Its
// consumer warps decode them in registers for the tensor cores. The first weights are copied before the kernel
// waits for its inputs (programmatic dependent launch, sm_90+). tiling.hpp has the layout. Only the consumers' loop is
// compiled for each format.
#pragma once

#include "common/split_barrier.cuh"
#include "cuda/gemv/consumer.cuh"
#include "cuda/gemv/producer.cuh"

namespace opsmith::inference::gemv {

#ifdef __CUDA_ARCH__
inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArchitecture = 0;
#endif

// A thread's four outputs of every few tokens. The producers have the first, since they are done first and can fetch
// the biases and the residual while the last stage is multiplied.
class Finisher {
 public:
  __device__ __forceinline__ Finisher(const Problem& problem, const Block& block) : problem_(problem), block_(block) {
    const Epilogue& epilogue = problem.epilogue;
    token_ = threadIdx.x >> problem.quad_shift;
    row_ = 4 * (threadIdx.x - (token_ << problem.quad_shift));
    if (row_ >= block.outputs || token_ >= token_step()) token_ = kMaxLines;
    if (token_ >= block.tokens) return;
    index_ = int64_t{static_cast<int>(blockIdx.y) * block.tokens + block.first_token + token_} * epilogue.count +
             problem.parts[block.part].first_output + block.first_row + row_;
    residual_ = epilogue.fetch_residual(index_, true);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Floats bias = block.matrix(problem, half * epilogue.gated).bias;
      if (bias && blockIdx.y == 0 && half <= epilogue.gated)
        biases_[half] = load_quad<false>(bias, block.first_row + row_, block.outputs - row_);
    }
  }

  // The usual epilogues each have a loop of their own, whose branches the compiler settles.
  __device__ __forceinline__ void run(float scale) {
    const Epilogue& any = problem_.epilogue;
    if (token_ >= block_.tokens) return;
    if (any.vectorised && !any.gated && any.activation == Activation::kIdentity && any.out.type == Type::kFloat32)
      return run({{any.out.data}, any.residual, any.count, Activation::kIdentity, false, true, any.scale * scale});
    if (any.vectorised && any.gated && any.activation == Activation::kSilu)
      return run({any.out, nullptr, any.count, Activation::kSilu, true, true, scale});
    Epilogue scaled = any;
    scaled.scale *= scale;
    run(scaled);
  }

 private:
  __device__ __forceinline__ int token_step() const { return blockDim.x >> problem_.quad_shift; }

  __device__ __forceinline__ void run(const Epilogue& epilogue) {
    const Tiling& tiling = problem_.tiling;
    const int64_t index_step = int64_t{token_step()} * epilogue.count;
    const int warp_step = block_.tokens * tiling.sum_pitch;
#pragma unroll 1
    for (int token = token_; token < block_.tokens; token += token_step(), index_ += index_step) {
      const Quad residual = residual_;
      residual_ = epilogue.fetch_residual(index_ + index_step, token + token_step() < block_.tokens);
      const float factor = block_.header().factors[token];
      const float* own = block_.warp_sums() + token * tiling.sum_pitch + row_;
      Quad sums[2] = {load_quad<true>(own, 4), load_quad<true>(own + block_.half_rows, epilogue.gated)};
      constexpr int kTogether = 4;
#pragma unroll 1
      for (int first = 1; first < tiling.column_warps; first += kTogether) {
#pragma unroll
        for (int warp = first; warp < first + kTogether; ++warp) {
          const bool exists = warp < tiling.column_warps;
          sums[0].add(load_quad<true>(own + warp * warp_step, exists));
          if (epilogue.gated) sums[1].add(load_quad<true>(own + warp * warp_step + block_.half_rows, exists));
        }
      }
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        float& sum = sums[index / 4].at[index % 4];
        sum = sum * factor + biases_[index / 4].at[index % 4];
      }
      epilogue.store(index_, block_.outputs - row_, epilogue.apply(sums, residual));
    }
  }

  const Problem& problem_;
  const Block& block_;
  int token_;
  int row_;
  int64_t index_;
  Quad residual_;
  Quad biases_[2] = {};
};

template <int LineTiles, bool Converts, Formats Which>
__device__ __forceinline__ void consume(const Problem& problem, const Block& block, int warp) {
  const Tiling& tiling = problem.tiling;
  const int thread = threadIdx.x - tiling.producer_threads;
  const int threads = blockDim.x - tiling.producer_threads;
  Consumer<LineTiles, Which> consumer(problem, block, warp);
  if constexpr (Converts) problem.prologue.prefetch_constants(thread, threads);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if constexpr (Converts) {
#pragma unroll 1
    for (int first = 0; first < block.stages; first += tiling.input_stages) {
      const int count = min(tiling.input_stages, block.stages - first);
      if (first > 0) sync_ring();
      consumer.convert(first, count);
      consumer.multiply(first, count);
    }
  } else {
#pragma unroll 1
    for (int token = thread; token < block.tokens; token += threads)
      set_factor(problem, block, token, problem.squares + block.first_token * problem.square_count,
                 problem.square_count);
    consumer.multiply(block.first_stage, block.stages);
  }
  // The sums go over the ring.
  asm volatile("bar.sync 4, %0;" ::"r"(threads) : "memory");
  consumer.store_sums(block.warp_sums());
}

template <int LineTiles, bool Converts, Formats Which = Formats::kAll, class OwnHooks>
__device__ __forceinline__ void run_block(const Problem& problem, const Group& group, char* room, OwnHooks hooks) {
  // The shuffle tells the compiler that a whole warp takes one branch, so that it may use the uniform registers.
  const int consumer = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) - problem.tiling.producer_threads, 0) >> 5;
  if (consumer < 0) {
    const Block block(problem, group, room);
    produce<Converts>(problem, block, hooks);
    hooks.prefetch();
    if (Converts && threadIdx.x < block.tokens)
      set_factor(problem, block, threadIdx.x, block.header().squares, 1 << block.token_shift);
  } else {
    consume<LineTiles, Converts, Which>(problem, Block(problem, group, room), consumer);
  }
  const Block block(problem, group, room);
  Finisher finisher(problem, block);
  const SplitBarrier barrier{static_cast<int>(blockDim.x)};
  if (consumer < 0) {
    barrier.arrive();
    barrier.wait();
  } else {
    barrier.sync();
  }
  finisher.run(hooks.scale());
}

inline Grid grid_of(const Tiling& tiling, int groups = 1) {
  return {.blocks = dim3(tiling.row_blocks, tiling.splits, groups),
          .threads = static_cast<unsigned>(tiling.threads()),
          .shared_bytes = static_cast<unsigned>(tiling.shared_bytes),
          .shared_percent = 100};
}

}  // namespace opsmith::inference::gemv
