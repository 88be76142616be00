// Hopper's GEMM: TMA fills a ring of k-tiles, and wgmma multiplies them.
//
// One thread of a block is the producer. Each of two warpgroups, the consumers, multiplies a panel of 64
// weight rows by all the tile's tokens: straight from shared memory, or decoded through registers. Blocks are
// persistent, so the next tile's first stages load during the epilogue:
//
//     | stage 0 | stage 1 | stage 2 | stage 3 |      | barriers
//                         |       staged sums        |
//
// A cluster is either two tiles, each of which loads half of their tokens for both (multicast), or the splits of one
// tile, which read one another's staged sums (split-K).
#include "cuda/sm90/gemm/kernel.cuh"

#include "common/cluster.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/weights.cuh"
#include "cuda/sm90/gemm/pipeline.cuh"
#include "cuda/sm90/gemm/wgmma.cuh"

namespace opsmith::inference::gemm::sm90 {
namespace {

constexpr int kConsumers = kConsumerWarps * kWarpSize;

// A block that has a multiprocessor to itself gives the producer a whole warpgroup, whose registers it can then hand to
// the consumers.
constexpr int threads_of(int tile_tokens, bool decodes) {
  return kConsumers + (blocks_that_fit(tile_tokens, decodes) == 1 ? 4 : 1) * kWarpSize;
}

struct Maps {
  TensorMap weights[Matrices::kMaxParts];
  TensorMap inputs[2];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// What the producer and the consumers both know.
template <int Tokens>
struct Block {
  const Problem& problem;
  const Plan& plan;
  char* ring;
  int cluster = plan.splits * plan.multicast;
  int rank = static_cast<int>(blockIdx.x) % cluster;
  KRange k_tiles{problem.shape, plan.splits > 1 ? rank : 0, plan.splits};

  __device__ __forceinline__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(ring + plan.ring_bytes); }
  __device__ __forceinline__ char* stage(int index) const { return ring + index * problem.shape.stage_bytes(Tokens); }
  __device__ __forceinline__ char* staged() const { return ring + plan.ring_bytes - Tokens * kTileRows * 4; }

  // Calls body(tile, how many this block has done).
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    const Shape& shape = problem.shape;
    const int row_groups = ceil_div(shape.row_tiles, plan.multicast);
#pragma unroll 1
    for (int index = blockIdx.x / cluster, done = 0; index < row_groups * ceil_div(shape.tokens, Tokens);
         index += gridDim.x / cluster, ++done) {
      TileIndex tile(index, row_groups, shape.tokens, Tokens);
      if (plan.multicast > 1) tile.row_tile = 2 * tile.row_tile + rank;
      body(tile, done);
    }
  }
};

template <int Tokens>
__device__ __forceinline__ void produce(const Block<Tokens>& block, const Maps& maps) {
  const Shape& shape = block.problem.shape;
  const Matrices& matrices = block.problem.job.matrices;
  const Plan& plan = block.plan;
  Barriers& barriers = block.barriers();
  Cursor cursor;
  block.for_each_tile([&](const TileIndex& tile, int done) {
    const Panel panels[] = {{matrices, tile.row_tile, 0}, {matrices, tile.row_tile, 1}};
    const auto load_weights = [&](int index, int stage) {
      barriers.full[stage].commit(shape.stage_bytes(Tokens));
      const int column = (block.k_tiles.first + index) * kTileColumns;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool column_major = matrices.parts[0].column_major;
        const int byte = (column_major ? panels[half].first_row : column) / 8 * shape.weight_bits;
        const int line = column_major ? column : panels[half].first_row;
        char* to = block.stage(stage) + half * shape.weight_panel_bytes();
        const TensorMap& map = maps.weights[panels[half].part];
        load_box(to, map, byte, line, barriers.full[stage]);
        if (shape.weight_bits == 32) load_box(to + kPanelBytes, map, byte + 128, line, barriers.full[stage]);
      }
    };
    // The first weights load while the kernel before still runs.
    const int early = done == 0 ? min(plan.stages, block.k_tiles.count) : 0;
#pragma unroll 1
    for (int index = 0; index < early; ++index) load_weights(index, index);
    if (done == 0) wait_for_earlier_kernels();

    cursor.stage = 0;
    bool is_drained = done == 0;
#pragma unroll 1
    for (int index = 0; index < block.k_tiles.count; ++index, cursor.advance(plan.stages)) {
      if (!is_drained && (block.stage(cursor.stage + 1) > block.staged() || index + 1 == block.k_tiles.count)) {
        barriers.drained.wait(done - 1);
        is_drained = true;
      }
      if (index >= early) {
        barriers.empty[cursor.stage].wait(cursor.phase() ^ 1);
        load_weights(index, cursor.stage);
      }
      constexpr int kBoxes = Tokens / kPanelRows;
#pragma unroll 1
      for (int box = plan.multicast > 1 ? block.rank : 0; box < shape.input_parts * kBoxes; box += plan.multicast) {
        load_box(block.stage(cursor.stage) + 2 * shape.weight_panel_bytes() + box * kPanelBytes,
                 maps.inputs[box / kBoxes], (block.k_tiles.first + index) * 128,
                 tile.first_token + box % kBoxes * kPanelRows, barriers.full[cursor.stage], plan.multicast);
      }
    }
  });
}

// One batch of wgmma is always in flight, so a stage is released a k-tile late.
template <class Operand, bool ColumnMajor, int Tokens>
__device__ __forceinline__ void multiply_in_place(const Block<Tokens>& block, Cursor& cursor, int half,
                                                  float (&sums)[Tokens / 2]) {
  constexpr int kStageBytes = 2 * kPanelBytes + Tokens * 128;
  constexpr int kWeightStep = (ColumnMajor ? 16 * 128 : 32) / 16;
  int previous = 0;
#pragma unroll 1
  for (int index = 0; index < block.k_tiles.count; ++index, cursor.advance(block.plan.stages)) {
    const uint64_t weights = descriptor_of(block.ring + cursor.stage * kStageBytes + half * kPanelBytes);
    const uint64_t inputs = descriptor_of(block.ring + cursor.stage * kStageBytes + 2 * kPanelBytes);
    block.barriers().full[cursor.stage].wait(cursor.phase());
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKSteps; ++step)
      wgmma<Operand, ColumnMajor>(sums, weights + step * kWeightStep, inputs + step * 2);
    wgmma_commit();
    wgmma_wait<1>();
    if (index > 0) release(block.barriers().empty[previous], block.plan.multicast);
    previous = cursor.stage;
  }
  wgmma_finish(sums);
  release(block.barriers().empty[previous], block.plan.multicast);
}

// While one warpgroup decodes and scales, the other has the tensor cores.
template <int Tokens>
__device__ __forceinline__ void decode_and_multiply(const Block<Tokens>& block, Cursor& cursor, int warp, int row_tile,
                                                    float (&sums)[Tokens / 2]) {
  const Shape& shape = block.problem.shape;
  const Matrices& matrices = block.problem.job.matrices;
  const Panel panel(matrices, row_tile, warp / 4);
  const int row = warp % 4 * 16;
  GroupScales scales(matrices.parts[panel.part], panel.first_row + row, block.k_tiles.first);
  float products[Tokens / 2] = {};
#pragma unroll 1
  for (int index = 0; index < block.k_tiles.count; ++index, cursor.advance(block.plan.stages)) {
    const char* stage = block.stage(cursor.stage);
    WeightFragment weights;
    block.barriers().full[cursor.stage].wait(cursor.phase());
    weights.decode(stage + warp / 4 * shape.weight_panel_bytes(), row, matrices.parts[0], scales.take());
    const uint64_t inputs = descriptor_of(stage + 2 * shape.weight_panel_bytes());
    const uint64_t input_remainders = inputs + Tokens * 128 / 16;
    const auto start_with = [&](const uint4(&left)[kKSteps], uint64_t right) {
      wgmma_fence();
      wgmma<false>(products, left[0], right);
#pragma unroll
      for (int step = 1; step < kKSteps; ++step) wgmma<true>(products, left[step], right + step * 2);
    };
    const auto add = [&](uint64_t right) {
#pragma unroll
      for (int step = 0; step < kKSteps; ++step) wgmma<true>(products, weights.leading[step], right + step * 2);
    };
    const auto finish = [&] {
      wgmma_commit();
      wgmma_finish(products);
    };
    // The small terms come first, so that they are not truncated against the large ones.
    if (shape.input_parts == 1) {
      start_with(weights.leading, inputs);
      finish();
    } else if (shape.weight_bits < 32) {
      start_with(weights.leading, input_remainders);
      add(inputs);
      finish();
    } else {
      start_with(weights.remainder, inputs);
      add(input_remainders);
      add(inputs);
      finish();
    }
    release(block.barriers().empty[cursor.stage], block.plan.multicast);
#pragma unroll
    for (int at = 0; at < Tokens / 2; ++at) sums[at] += products[at] * weights.scales[at % 4 / 2];
  }
}

__device__ __forceinline__ void synchronize_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory");
}

// The residual is read all at once at a tile's end, by every block at the same time, so it is best in the L2 cache.
__device__ __forceinline__ void prefetch_residual(const Problem& problem, const TileIndex& tile, int begin, int end) {
  const int64_t outputs = problem.job.matrices.outputs();
  const int output = tile.row_tile * kTileRows + threadIdx.x % 4 * 32;
  if (problem.job.residual == nullptr || output >= outputs) return;
  end = min(tile.first_token + end, problem.shape.tokens);
#pragma unroll 1
  for (int token = tile.first_token + begin + threadIdx.x / 4; token < end; token += kConsumers / 4)
    prefetch_to_l2(problem.job.residual + token * outputs + output);
}

template <int Tokens, bool Decodes>
__device__ __forceinline__ void consume(const Block<Tokens>& block, int warp) {
  const Problem& problem = block.problem;
  const int splits = block.plan.splits;
  wait_for_earlier_kernels();
  Cursor cursor;
  block.for_each_tile([&](const TileIndex& tile, int) {
    // The splits share out the tile's tokens for the epilogue.
    const int tokens = min(Tokens, problem.shape.tokens - tile.first_token);
    const int begin = splits > 1 ? tokens * block.rank / splits : 0;
    const int end = splits > 1 ? tokens * (block.rank + 1) / splits : tokens;
    prefetch_residual(problem, tile, begin, end);

    float sums[Tokens / 2] = {};
    cursor.stage = 0;
    if constexpr (Decodes) {
      decode_and_multiply(block, cursor, warp, tile.row_tile, sums);
    } else if (problem.job.matrices.parts[0].column_major) {
      (problem.inputs.type == Type::kFloat16 ? multiply_in_place<Float16, true>(block, cursor, warp / 4, sums)
                                             : multiply_in_place<Bfloat16, true>(block, cursor, warp / 4, sums));
    } else {
      (problem.inputs.type == Type::kFloat16 ? multiply_in_place<Float16, false>(block, cursor, warp / 4, sums)
                                             : multiply_in_place<Bfloat16, false>(block, cursor, warp / 4, sums));
    }

    auto* staged = reinterpret_cast<float*>(block.staged());
    synchronize_consumers();
    stage_sums(staged, warp * 16, sums);
    const Epilogue epilogue(problem, tile.row_tile);
    splits > 1 ? synchronize_cluster(splits) : synchronize_consumers();
    epilogue.run<4>(tile.first_token, begin, end, threadIdx.x, kConsumers, sum_of_splits(splits, [&](int split) {
                      return splits > 1 ? in_cluster_block(staged, split) : staged;
                    }));
    // TMA is to overwrite what ordinary stores wrote.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    release(block.barriers().drained, block.plan.multicast);
  });
}

#endif

template <int Tokens, bool Decodes>
__global__ void __launch_bounds__(threads_of(Tokens, Decodes), blocks_that_fit(Tokens, Decodes))
    gemm([[maybe_unused]] const __grid_constant__ Problem problem, [[maybe_unused]] const __grid_constant__ Plan plan,
         [[maybe_unused]] const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char ring[];
  let_next_kernel_start();
  const Block<Tokens> block{problem, plan, ring};
  const int warp = warp_index();
  if (threadIdx.x == 0) block.barriers().initialise(plan.multicast);
  if (warp == 1 && lane_index() < sizeof(Maps) / sizeof(TensorMap))
    asm volatile("prefetch.tensormap [%0];" ::"l"(reinterpret_cast<const TensorMap*>(&maps) + lane_index()));
  synchronize_cluster(plan.multicast);

  constexpr bool kIsAlone = blocks_that_fit(Tokens, Decodes) == 1;
  if (warp >= kConsumerWarps) {
    if constexpr (kIsAlone) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == kConsumerWarps && elect_one()) produce(block, maps);
    __syncwarp();
    if (plan.splits > 1) synchronize_cluster(plan.splits);
    // A block's shared memory must outlast the others' use of it.
    if (block.cluster > 1) synchronize_cluster(block.cluster);
  } else {
    if constexpr (kIsAlone) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<Tokens, Decodes>(block, warp);
    if (block.cluster > 1) synchronize_cluster(block.cluster);
  }
#endif
}

// Its limit of threads tells the host which code was loaded.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__launch_bounds__(kWarpSize)
#endif
    __global__ void wgmma_probe() {
}

}  // namespace

bool is_available(const Launcher& launcher) {
  if (launcher.architecture != 90) return false;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, wgmma_probe), "loading the kernels");
  return attributes.maxThreadsPerBlock == kWarpSize;
}

void launch(const Launcher& launcher, const Problem& problem, const Plan& plan) {
  const Shape& shape = problem.shape;
  const Matrices& matrices = problem.job.matrices;
  Maps maps{};
  for (int index = 0; index < matrices.count; ++index) {
    const Linear& part = matrices.parts[index];
    const int64_t lines = part.column_major ? part.columns : part.rows;
    maps.weights[index] = map_of_lines(part.weight.data, lines, part.rows * part.row_bytes() / lines,
                                       std::min(8 * shape.weight_bits, 128));
  }
  for (int part = 0; part < shape.input_parts; ++part) {
    const Floats inputs = problem.inputs + int64_t{part} * shape.tokens * problem.input_pitch;
    maps.inputs[part] = map_of_lines(inputs.data, shape.tokens, 2 * int64_t{problem.input_pitch}, 128);
  }
  const auto kernel = plan.tile_tokens == 256   ? gemm<256, false>
                      : plan.tile_tokens == 128 ? (shape.decodes ? gemm<128, true> : gemm<128, false>)
                                                : (shape.decodes ? gemm<64, true> : gemm<64, false>);
  const Grid grid{.blocks = static_cast<unsigned>(plan.blocks),
                  .threads = static_cast<unsigned>(threads_of(plan.tile_tokens, shape.decodes)),
                  .shared_bytes = static_cast<unsigned>(plan.ring_bytes + kBarrierBytes),
                  .cluster = static_cast<unsigned>(plan.splits * plan.multicast),
                  .shared_percent = 100};
  launcher.overlapped(kernel, grid, problem, plan, maps);
}

}  // namespace opsmith::inference::gemm::sm90
