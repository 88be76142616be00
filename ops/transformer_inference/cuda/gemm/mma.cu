// The portable GEMM, from sm_75 up: cp.async fills a ring of k-tiles, and mma.sync multiplies them.
//
// The weights are the instruction's A operand, so that they can be decoded in registers, and the tokens its B operand.
// A warp owns 32 rows by 64 tokens of the block's tile:
//
//                  tokens 0-63   64-127
//     panel 0   |    warp 0    | warp 4 |
//               |    warp 1    | warp 5 |
//     panel 1   |    warp 2    | warp 6 |
//               |    warp 3    | warp 7 |
//
// With split-K, each block leaves its sums in the workspace, and a second kernel adds them and runs the epilogue.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/weights.cuh"

namespace opsmith::inference::gemm {
namespace {

constexpr int kMaxThreads = 8 * kWarpSize;
constexpr int kWarpRows = 32;
constexpr int kBatch = 2;  // of the epilogue

// A thread's share in copying a k-tile of some lines of a matrix into shared memory: the same 16 bytes of every few
// lines. What lies outside the matrix becomes zero.
class LineCopy {
 public:
  __device__ __forceinline__ LineCopy(int line_bytes, int thread, int threads) : line_bytes_(line_bytes) {
    const int shift = 32 - __clz(line_bytes / 16 - 1);
    byte_ = (thread & (1 << shift) - 1) * 16;
    line_ = thread >> shift;
    step_ = threads >> shift;
  }

  // `corner` is the first byte of the first line. From there the matrix has `lines_left` lines of `bytes_left` bytes.
  __device__ __forceinline__ void start(char* to, int lines, const char* corner, int64_t pitch, int lines_left,
                                        int64_t bytes_left) const {
    if (byte_ >= line_bytes_) return;
    if (byte_ >= bytes_left) lines_left = 0;
    const char* from = corner + line_ * pitch + byte_;
#pragma unroll 4
    for (int line = line_; line < lines; line += step_, from += step_ * pitch) {
      char* target = to + (line_bytes_ < 128 ? line * line_bytes_ + byte_ : swizzled(line, byte_));
      copy_async(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4*>(from), line < lines_left);
    }
  }

 private:
  int line_bytes_;
  int byte_;
  int line_;
  int step_;
};

using WarpSums = float[kWarpRows / 16][kWarpTokens / 2];

// Adds a k-tile's products. Those of decoded weights are summed apart and then scaled, which also keeps the tensor
// cores' truncation from growing with the length of a row.
template <class Operand, bool Decodes>
__device__ __forceinline__ void multiply(WarpSums& sums, const WeightFragment (&weights)[2], const char* inputs,
                                         const Shape& shape, int part_bytes) {
#pragma unroll
  for (int token = 0; token < kWarpTokens; token += 16) {
    float4 products[2][2];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const float* own = sums[block / 2] + token / 2 + block % 2 * 4;
      products[block / 2][block % 2] = Decodes ? float4{} : float4{own[0], own[1], own[2], own[3]};
    }
    const auto add_products = [&](const char* part, bool of_remainders) {
#pragma unroll
      for (int step = 0; step < kKSteps; ++step) {
        const uint4 b = load_across<false>(*reinterpret_cast<const PanelTile*>(part), token, 16 * step);
#pragma unroll
        for (int rows = 0; rows < 2; ++rows) {
          const uint4& a = of_remainders ? weights[rows].remainder[step] : weights[rows].leading[step];
          multiply_add<Operand>(products[rows][0], a, b.x, b.y);
          multiply_add<Operand>(products[rows][1], a, b.z, b.w);
        }
      }
    };
    if (Decodes && shape.weight_bits == 32) add_products(inputs, true);
    if (Decodes && shape.input_parts == 2) add_products(inputs + part_bytes, false);
    add_products(inputs, false);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Quad product = reinterpret_bits<Quad>(products[block / 2][block % 2]);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        float& sum = sums[block / 2][token / 2 + block % 2 * 4 + index];
        sum = Decodes ? sum + product.at[index] * weights[block / 2].scales[index / 2] : product.at[index];
      }
    }
  }
}

template <class Operand, bool Decodes>
__global__ void __launch_bounds__(kMaxThreads, Decodes ? 1 : 2)
    gemm(const __grid_constant__ Problem problem, const Tiling tiling, float* partial_sums) {
  extern __shared__ __align__(1024) char ring[];
  let_next_kernel_start();

  const Shape& shape = problem.shape;
  const int warp = warp_index();
  const TileIndex tile(blockIdx.x, shape.row_tiles, shape.tokens, tiling.tile_tokens);
  const KRange k_tiles(shape, blockIdx.y, tiling.splits);
  // The warps that multiply a panel also load it.
  const int half = warp % 4 / 2;
  const Panel panel(problem.job.matrices, tile.row_tile, half);
  const Linear& linear = problem.job.matrices.parts[panel.part];
  const int bits = Decodes ? shape.weight_bits : 16;
  const int panel_bytes = kPanelBytes / 16 * bits;
  const int part_bytes = tiling.tile_tokens * 128;
  const auto stage_at = [&](int stage) { return ring + stage * shape.stage_bytes(tiling.tile_tokens); };

  const auto load_weights = [&](int k_tile, int stage) {
    const auto lines = static_cast<int>(linear.column_major ? linear.columns : linear.rows);
    const int64_t pitch = (linear.column_major ? linear.rows : linear.columns) * bits >> 3;
    const int line = linear.column_major ? k_tile * kTileColumns : panel.first_row;
    const int64_t byte = int64_t{linear.column_major ? panel.first_row : k_tile * kTileColumns} * bits >> 3;
    LineCopy(8 * bits, (warp / 4 * 2 + warp % 2) * kWarpSize + lane_index(), blockDim.x / 2)
        .start(stage_at(stage) + half * panel_bytes, kPanelRows, linear.weight.as<char>() + line * pitch + byte, pitch,
               lines - line, pitch - byte);
  };
  const auto load_inputs = [&](int k_tile, int stage) {
    const int64_t pitch = 2 * problem.input_pitch;
#pragma unroll 1
    for (int part = 0; part < (Decodes ? shape.input_parts : 1); ++part) {
      const char* corner = problem.inputs.as<char>() + (int64_t{part} * shape.tokens + tile.first_token) * pitch;
      LineCopy(128, threadIdx.x, blockDim.x)
          .start(stage_at(stage) + 2 * panel_bytes + part * part_bytes, tiling.tile_tokens, corner + k_tile * 128,
                 pitch, shape.tokens - tile.first_token, pitch - k_tile * 128);
    }
  };

  // The loads run `ahead` k-tiles before the products. Those of the first weights overlap the kernel before.
  const int ahead = tiling.stages - 1;
#pragma unroll 1
  for (int index = 0; index < min(ahead, k_tiles.count); ++index) load_weights(k_tiles.first + index, index);
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int index = 0; index < ahead; ++index) {
    if (index < k_tiles.count) load_inputs(k_tiles.first + index, index);
    commit_copies();
  }

  WarpSums sums = {};
  const int row = warp % 2 * kWarpRows;
  [[maybe_unused]] GroupScales scales[] = {{linear, panel.first_row + row, k_tiles.first},
                                           {linear, panel.first_row + row + 16, k_tiles.first}};
#pragma unroll 1
  for (int index = 0, stage = 0, free = ahead; index < k_tiles.count; ++index) {
    static_assert(kMaxStages == 4);
    ahead == 3 ? wait_for_groups<2>() : ahead == 2 ? wait_for_groups<1>() : wait_for_groups<0>();
    __syncthreads();
    if (index + ahead < k_tiles.count) {
      load_weights(k_tiles.first + index + ahead, free);
      load_inputs(k_tiles.first + index + ahead, free);
    }
    commit_copies();
    if (ahead == 0) {
      wait_for_copies();
      __syncthreads();
    }
    WeightFragment weights[2];
#pragma unroll
    for (int rows = 0; rows < 2; ++rows) {
      if constexpr (Decodes) {
        weights[rows].decode(stage_at(stage) + half * panel_bytes, row + 16 * rows, linear, scales[rows].take());
      } else {
        weights[rows].load(stage_at(stage) + half * panel_bytes, row + 16 * rows, linear.column_major);
      }
    }
    multiply<Operand, Decodes>(sums, weights, stage_at(stage) + 2 * panel_bytes + warp / 4 * kPanelBytes, shape,
                               part_bytes);
    free = stage;
    stage = stage == ahead ? 0 : stage + 1;
  }

  const auto stage_own = [&](float* staged) {
    stage_sums(staged, warp % 4 * kWarpRows, sums[0]);
    stage_sums(staged, warp % 4 * kWarpRows + 16, sums[1]);
  };
  if (tiling.splits > 1) {
    const int64_t block = int64_t{blockIdx.x} * tiling.splits + blockIdx.y;
    return stage_own(partial_sums + (block * tiling.tile_tokens + warp / 4 * kWarpTokens) * kTileRows);
  }
  // 64 tokens at a time, so that two blocks fit a T4's shared memory.
  auto* staged = reinterpret_cast<float*>(ring);
  const Epilogue epilogue(problem, tile.row_tile);
#pragma unroll 1
  for (int first = 0; first < tiling.tile_tokens; first += kWarpTokens) {
    __syncthreads();
    if (warp / 4 * kWarpTokens == first) stage_own(staged);
    __syncthreads();
    epilogue.run<kBatch>(tile.first_token + first, 0, kWarpTokens, threadIdx.x, blockDim.x,
                         sum_of_splits(1, [&](int) { return staged; }));
  }
}

constexpr int kReducedTokens = 16;  // by one block

__global__ void __launch_bounds__(kMaxThreads)
    reduce_splits(const __grid_constant__ Problem problem, const Tiling tiling, const float* partial_sums) {
  let_next_kernel_start();
  const TileIndex tile(blockIdx.x, problem.shape.row_tiles, problem.shape.tokens, tiling.tile_tokens);
  const Epilogue epilogue(problem, tile.row_tile);
  const int tile_floats = tiling.tile_tokens * kTileRows;
  const float* first = partial_sums + int64_t{blockIdx.x} * tiling.splits * tile_floats;
  const int begin = blockIdx.y * kReducedTokens;
  wait_for_earlier_kernels();
  epilogue.run<kBatch>(tile.first_token, begin, begin + kReducedTokens, threadIdx.x, kMaxThreads,
                       sum_of_splits(tiling.splits, [&](int split) { return first + split * tile_floats; }));
}

}  // namespace

void launch_mma(Launcher launcher, const Problem& problem, const Tiling& tiling, float* partial_sums) {
  const auto tiles = static_cast<unsigned>(tiles_of(problem.shape, tiling.tile_tokens));
  const int shared_bytes = std::max(tiling.stages * problem.shape.stage_bytes(tiling.tile_tokens),
                                    kWarpTokens * kTileRows * int{sizeof(float)});
  const Grid grid{.blocks = dim3(tiles, tiling.splits),
                  .threads = static_cast<unsigned>(tiling.tile_tokens / kWarpTokens * 4 * kWarpSize),
                  .shared_bytes = static_cast<unsigned>(shared_bytes),
                  .shared_percent = 100};
  const auto kernel = problem.shape.decodes                   ? gemm<Float16, true>
                      : problem.inputs.type == Type::kFloat16 ? gemm<Float16, false>
                                                              : gemm<Bfloat16, false>;
  launcher.overlapped(kernel, grid, problem, tiling, partial_sums);
  if (tiling.splits == 1) return;
  launcher.may_overlap = true;
  launcher.overlapped(reduce_splits, {dim3(tiles, tiling.tile_tokens / kReducedTokens), kMaxThreads}, problem, tiling,
                      partial_sums);
}

}  // namespace opsmith::inference::gemm
