// Hopper's GEMM: TMA fills a ring of k-tiles, and wgmma multiplies them.
//
// One thread of a block is the producer. Each of two warpgroups, the consumers, multiplies a panel of 64 weight rows by
// all the tile's tokens: straight from shared memory, or decoded through registers. Blocks are persistent, and the next
// tile's first stages load during the epilogue:
//
//     | stage 0 | stage 1 | stage 2 | stage 3 |      | barriers
//     | other splits' sums |       staged sums       |
//
// With split-K, a tile's blocks are a cluster and have no other tile. Each finishes a share of its tokens.
#include "cuda/sm90/gemm/kernel.cuh"

#include "cuda/gemm/epilogue.cuh"
#include "cuda/sm90/gemm/mainloop.cuh"

namespace opsmith::inference::gemm::sm90 {
namespace {

// Consumers that decode, or have many sums, take over the registers of a whole producer warpgroup (setmaxnreg). The
// others keep to 128, as if they were 512 threads, which leaves some for the prologue that runs alongside.
constexpr bool takes_all_registers(int tile_tokens, bool decodes) { return decodes || tile_tokens == 256; }
constexpr int threads_of(int tile_tokens, bool decodes) {
  return kConsumers + (takes_all_registers(tile_tokens, decodes) ? 4 : 1) * kWarpSize;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Every block reads its residual at the same time, at a tile's end, so it is best in the L2 cache by then.
__device__ __forceinline__ void prefetch_residual(const Projection& job, int row_tile, int first_token, int count) {
  const int64_t outputs = job.matrices.outputs();
  const int output = row_tile * kTileRows + threadIdx.x % 4 * 32;
  if (job.residual == nullptr || output >= outputs) return;
#pragma unroll 1
  for (int token = threadIdx.x / 4; token < count; token += kConsumers / 4)
    prefetch_to_l2(job.residual + (first_token + token) * outputs + output);
}

// Sends each other split its share of the `tokens` staged tokens, and adds what they send to this one's.
template <int Tokens>
__device__ __forceinline__ void reduce_splits(const Block<Tokens>& block, int tokens, int share) {
  const int splits = block.tiling.splits;
  auto* staged = reinterpret_cast<float*>(block.staged());
  auto* slots = reinterpret_cast<float*>(block.ring);
  const auto floats_of = [&](int split) { return max(min(share, tokens - split * share), 0) * kTileRows; };
  const int slot_floats = share * kTileRows;
  TmaBarrier& received = block.barriers().received;
  wait_for_cluster();
  if (const int other = threadIdx.x / kWarpSize; other < splits && elect_one()) {
    if (other == block.split) {
      received.commit((splits - 1) * floats_of(other) * 4);
    } else if (floats_of(other) > 0) {
      const int slot = block.split - (block.split > other ? 1 : 0);
      send(other, slots + slot * slot_floats, staged + other * slot_floats, floats_of(other) * 4, received);
    }
  }
  received.wait(0);
  arrive_in_cluster();
  float* own = staged + block.split * slot_floats;
#pragma unroll 2
  for (int at = threadIdx.x * 4; at < floats_of(block.split); at += kConsumers * 4)
    store_quad<true>({own}, at, 4, add_splits(own + at, slots + at, splits - 1, slot_floats));
  synchronize_consumers();
}

template <int Tokens, bool Decodes>
__device__ __forceinline__ void consume(const Block<Tokens>& block, int warp) {
  const Problem& problem = block.problem;
  const bool is_split = block.tiling.splits > 1;
  Cursor cursor;
  block.for_each_tile([&](const TileIndex& tile, int) {
    const int tokens = min(Tokens, problem.shape.tokens - tile.first_token);
    const int share = share_of(tokens, block.tiling.splits);
    const int begin = block.split * share;
    const int count = min(share, tokens - begin);
    const Epilogue epilogue(problem, tile.row_tile);
    wait_for_earlier_kernels();
    prefetch_residual(problem.job, tile.row_tile, tile.first_token + begin, count);

    float sums[Tokens / 2] = {};
    multiply<Decodes>(block, cursor, warp, tile.row_tile, sums);
    if (is_split) arrive_in_cluster();  // this block's ring is free for the others' sums

    auto* staged = reinterpret_cast<float*>(block.staged());
    synchronize_consumers();
    stage_sums(staged, warp * 16, sums);
    fence_for_tma();
    synchronize_consumers();
    if (is_split) reduce_splits(block, tokens, share);
    epilogue.run<Tokens == 256 ? 8 : 4>(staged + begin * kTileRows, tile.first_token + begin, count, kConsumers);
    __syncwarp();
    release(block.barriers().drained);
  });
  // A block must outlast the copies of its sums.
  if (is_split) wait_for_cluster();
}

#endif

template <int Tokens, bool Decodes>
__global__ void __launch_bounds__(takes_all_registers(Tokens, Decodes) ? threads_of(Tokens, Decodes) : 512, 1)
    gemm([[maybe_unused]] const __grid_constant__ Problem problem,
         [[maybe_unused]] const __grid_constant__ Tiling tiling, [[maybe_unused]] const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char ring[];
  let_next_kernel_start();
  const Block<Tokens> block{problem, tiling, ring};
  const int warp = warp_index();
  if (warp == 0) block.barriers().initialise(lane_index());
  if (warp == 1 && lane_index() < problem.job.matrices.count) prefetch_map(maps.weights[lane_index()]);
  if (warp == 2 && lane_index() < problem.shape.input_parts) prefetch_map(maps.inputs[lane_index()]);
  __syncthreads();

  if (warp >= kConsumerWarps) {
    if constexpr (takes_all_registers(Tokens, Decodes)) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kConsumerWarps && elect_one()) produce(block, maps);
    __syncwarp();
    for (int phase = 0; phase < 2 && tiling.splits > 1; ++phase) {
      arrive_in_cluster();
      wait_for_cluster();
    }
  } else {
    if constexpr (takes_all_registers(Tokens, Decodes)) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<Tokens, Decodes>(block, warp);
  }
#endif
}

// Its limit of threads tells the host which code was loaded.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kWarpSize) wgmma_probe() {}
#else
__global__ void wgmma_probe() {}
#endif

}  // namespace

bool is_available(const Launcher& launcher) {
  if (launcher.gpu.architecture != 90) return false;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, wgmma_probe), "loading the kernels");
  return attributes.maxThreadsPerBlock == kWarpSize;
}

void launch(const Launcher& launcher, const Problem& problem, const Tiling& tiling) {
  const Shape& shape = problem.shape;
  const Matrices& matrices = problem.job.matrices;
  Maps maps{};
  for (int index = 0; index < matrices.count; ++index) {
    const Linear& part = matrices.parts[index];
    const int64_t lines = part.column_major ? part.columns : part.rows;
    maps.weights[index] = map_of_lines(part.weight.data, lines, part.rows * part.row_bytes() / lines, kPanelRows,
                                       std::min(8 * shape.weight_bits, 128));
  }
  for (int part = 0; part < shape.input_parts; ++part) {
    const Floats inputs = problem.inputs + int64_t{part} * shape.tokens * problem.input_pitch;
    maps.inputs[part] =
        map_of_lines(inputs.data, shape.tokens, 2 * int64_t{problem.input_pitch}, tiling.tile_tokens, 128);
  }
  const auto kernel = tiling.tile_tokens == 256   ? (shape.decodes ? gemm<256, true> : gemm<256, false>)
                      : tiling.tile_tokens == 128 ? (shape.decodes ? gemm<128, true> : gemm<128, false>)
                                                  : (shape.decodes ? gemm<64, true> : gemm<64, false>);
  const int64_t tiles = std::min<int64_t>(tiles_of(shape, tiling.tile_tokens), launcher.gpu.multiprocessors);
  const Grid grid{.blocks = static_cast<unsigned>(tiles * tiling.splits),
                  .threads = static_cast<unsigned>(threads_of(tiling.tile_tokens, shape.decodes)),
                  .shared_bytes = kRingBytes + kBarrierBytes,
                  .cluster = static_cast<unsigned>(tiling.splits),
                  .shared_percent = 100};
  launcher.overlapped(kernel, grid, problem, tiling, maps);
}

}  // namespace opsmith::inference::gemm::sm90
