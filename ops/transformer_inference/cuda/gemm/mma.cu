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
constexpr int kRun = 4;  // of the epilogue

// A thread's share in copying some lines of a matrix into shared memory, one k-tile after another: the same 16 bytes of
// every few lines. What lies outside the matrix becomes zero.
class LineCopy {
 public:
  // A k-tile is `lines` lines of `line_bytes`, at most 128, which `threads` threads share. The first starts at
  // `corner`, and from there the matrix has `lines_left` lines and `bytes_left` bytes of each.
  __device__ __forceinline__ LineCopy(int lines, int line_bytes, int thread, int threads, const char* corner,
                                      int64_t pitch, int lines_left, int64_t bytes_left) {
    const int shift = 32 - __clz(line_bytes / 16 - 1);
    const int byte = (thread & (1 << shift) - 1) * 16;
    const int line = thread >> shift;
    step_ = threads >> shift;
    copies_ = byte < line_bytes ? lines / step_ : 0;
    from_ = corner + line * pitch + byte;
    offset_ = line_bytes < 128 ? line * line_bytes + byte : swizzled(line, byte);
    lines_left_ = lines_left - line;
    vectors_left_ = static_cast<int>((bytes_left - byte) >> 4);
  }

  // Copies the k-tile that lies `lines` lines and `bytes` bytes past the first.
  __device__ __forceinline__ void start(char* to, int line_bytes, int64_t pitch, int lines, int64_t bytes) const {
    const int lines_left = bytes >> 4 < vectors_left_ ? lines_left_ - lines : 0;
    const char* from = from_ + lines * pitch + bytes;
    to += offset_;
#pragma unroll 1
    for (int first = 0; first < copies_; first += 4) {
#pragma unroll
      for (int copy = first; copy < first + 4; ++copy, from += step_ * pitch, to += step_ * line_bytes) {
        if (line_bytes == 128 || copy < copies_)
          copy_async(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from), copy * step_ < lines_left);
      }
    }
  }

  // The same for a matrix of the same shape, `bytes` further on.
  __device__ __forceinline__ LineCopy moved(int64_t bytes) const {
    LineCopy copy = *this;
    copy.from_ += bytes;
    return copy;
  }

 private:
  const char* from_;
  int offset_;
  int step_;  // in lines; a multiple of 8, so that the swizzle stays the same
  int copies_;
  int lines_left_;
  int vectors_left_;
};

// For each 16 rows and 8 tokens.
using WarpSums = float4[kWarpRows / 16][kWarpTokens / 8];

// Adds a k-tile's products, for 16-bit weights that need no decoding.
template <class Operand>
__device__ __forceinline__ void multiply_in_place(WarpSums& sums, const char* panel, int row, bool column_major,
                                                  const char* inputs) {
#pragma unroll
  for (int step = 0; step < kKSteps; ++step) {
    const uint4 a[] = {load_weights(panel, row, step, column_major), load_weights(panel, row + 16, step, column_major)};
#pragma unroll
    for (int token = 0; token < kWarpTokens; token += 16) {
      const uint4 b = load_across<false>(*reinterpret_cast<const PanelTile*>(inputs), token, 16 * step);
#pragma unroll
      for (int rows = 0; rows < 2; ++rows) {
        multiply_add<Operand>(sums[rows][token / 8], a[rows], b.x, b.y);
        multiply_add<Operand>(sums[rows][token / 8 + 1], a[rows], b.z, b.w);
      }
    }
  }
}

// The same for decoded weights. The products are summed apart and then scaled, which also keeps the tensor cores'
// truncation from growing with the length of a row.
__device__ __forceinline__ void multiply_decoded(WarpSums& sums, const WeightFragment (&weights)[2], const char* inputs,
                                                 const Shape& shape, int part_bytes) {
  constexpr int kTogether = 32;  // tokens
#pragma unroll
  for (int first = 0; first < kWarpTokens; first += kTogether) {
    float4 products[2][kTogether / 8] = {};
    const auto add_products = [&](const char* part, bool of_remainders) {
#pragma unroll
      for (int index = 0; index < kKSteps * kTogether / 16; ++index) {
        const int step = index / (kTogether / 16);
        const int token = index % (kTogether / 16) * 16;
        const uint4 b = load_across<false>(*reinterpret_cast<const PanelTile*>(part), first + token, 16 * step);
#pragma unroll
        for (int rows = 0; rows < 2; ++rows) {
          const uint4& a = of_remainders ? weights[rows].remainder[step] : weights[rows].leading[step];
          multiply_add<Float16>(products[rows][token / 8], a, b.x, b.y);
          multiply_add<Float16>(products[rows][token / 8 + 1], a, b.z, b.w);
        }
      }
    };
    if (shape.weight_bits == 32) add_products(inputs, true);
    if (shape.input_parts == 2) add_products(inputs + part_bytes, false);
    add_products(inputs, false);
#pragma unroll
    for (int index = 0; index < 2 * kTogether / 8; ++index) {
      const auto [upper, lower] = weights[index % 2].scales;
      const float4& product = products[index % 2][index / 2];
      float4& sum = sums[index % 2][first / 8 + index / 2];
      sum = {sum.x + product.x * upper, sum.y + product.y * upper, sum.z + product.z * lower,
             sum.w + product.w * lower};
    }
  }
}

template <class Operand, bool Decodes>
__global__ void __launch_bounds__(kMaxThreads, 1)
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

  const bool column_major = problem.job.matrices.parts[0].column_major;
  const int line_bytes = min(8 * bits, 128);
  const int64_t pitch = (column_major ? linear.rows : linear.columns) * bits >> 3;
  const int first_line = column_major ? 0 : panel.first_row;
  const int64_t first_byte = column_major ? int64_t{panel.first_row} * bits >> 3 : 0;
  const LineCopy weight_copy(kPanelRows, line_bytes, (warp / 4 * 2 + warp % 2) * kWarpSize + lane_index(),
                             blockDim.x / 2, linear.weight.as<char>() + first_line * pitch + first_byte, pitch,
                             static_cast<int>(column_major ? linear.columns : linear.rows) - first_line,
                             pitch - first_byte);
  const auto copy_weights = [&](int k_tile, int stage) {
#pragma unroll 1
    for (int piece = 0; piece < (bits == 32 ? 2 : 1); ++piece) {
      weight_copy.start(stage_at(stage) + half * panel_bytes + piece * kPanelBytes, line_bytes, pitch,
                        column_major ? k_tile * kTileColumns : 0,
                        (column_major ? 0 : int64_t{k_tile} * 8 * bits) + piece * 128);
    }
  };
  const int64_t input_pitch = 2 * int64_t{problem.input_pitch};
  const LineCopy input_copy(tiling.tile_tokens, 128, threadIdx.x, blockDim.x,
                            problem.inputs.as<char>() + tile.first_token * input_pitch, input_pitch,
                            shape.tokens - tile.first_token, input_pitch);
  const auto copy_inputs = [&](int k_tile, int stage) {
    char* to = stage_at(stage) + 2 * panel_bytes;
    input_copy.start(to, 128, input_pitch, 0, int64_t{k_tile} * 128);
    if (Decodes && shape.input_parts == 2)
      input_copy.moved(shape.tokens * input_pitch).start(to + part_bytes, 128, input_pitch, 0, int64_t{k_tile} * 128);
  };

  // The loads run `ahead` k-tiles before the products. Those of the first weights overlap the kernel before.
  const int ahead = tiling.stages - 1;
#pragma unroll 1
  for (int index = 0; index < min(ahead, k_tiles.count); ++index) copy_weights(k_tiles.first + index, index);
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int index = 0; index < ahead; ++index) {
    if (index < k_tiles.count) copy_inputs(k_tiles.first + index, index);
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
      copy_weights(k_tiles.first + index + ahead, free);
      copy_inputs(k_tiles.first + index + ahead, free);
    }
    commit_copies();
    if (ahead == 0) {
      wait_for_copies();
      __syncthreads();
    }
    const char* own_panel = stage_at(stage) + half * panel_bytes;
    const char* inputs = stage_at(stage) + 2 * panel_bytes + warp / 4 * kPanelBytes;
    // The compiler would otherwise keep every address that follows from it in a register.
    const int own_row = opaque(row);
    if constexpr (Decodes) {
      WeightFragment weights[2];
      with_any_storage(problem.job.matrices.parts[0], [&](auto stored) {
        weights[0].decode<decltype(stored)>(own_panel, own_row, column_major, scales[0]);
        weights[1].decode<decltype(stored)>(own_panel, own_row + 16, column_major, scales[1]);
      });
      multiply_decoded(sums, weights, inputs, shape, part_bytes);
    } else {
      multiply_in_place<Operand>(sums, own_panel, own_row, column_major, inputs);
    }
    free = stage;
    stage = stage == ahead ? 0 : stage + 1;
  }

  const auto stage_own = [&](float* staged) {
#pragma unroll
    for (int index = 0; index < 2 * kWarpTokens / 8; ++index) {
      const float4& sum = sums[index % 2][index / 2];
      stage_sums(staged + index / 2 * 8 * kTileRows, warp % 4 * kWarpRows + index % 2 * 16,
                 {sum.x, sum.y, sum.z, sum.w});
    }
  };
  if (tiling.splits > 1) {
    const int64_t block = int64_t{blockIdx.x} * tiling.splits + blockIdx.y;
    return stage_own(partial_sums + (block * tiling.tile_tokens + warp / 4 * kWarpTokens) * kTileRows);
  }
  // 64 tokens at a time, so that the sums fit any ring.
  auto* staged = reinterpret_cast<float*>(ring);
  const Epilogue epilogue(problem, tile.row_tile);
#pragma unroll 1
  for (int first = 0; first < tiling.tile_tokens; first += kWarpTokens) {
    __syncthreads();
    if (warp / 4 * kWarpTokens == first) stage_own(staged);
    __syncthreads();
    epilogue.run<kRun>(staged, tile.first_token + first, min(kWarpTokens, shape.tokens - tile.first_token - first),
                       blockDim.x);
  }
}

constexpr int kReducedTokens = kMaxThreads * 4 / kTileRows;  // by one block

__global__ void __launch_bounds__(kMaxThreads)
    reduce_splits(const __grid_constant__ Problem problem, const Tiling tiling, const float* partial_sums) {
  __shared__ __align__(16) float staged[kReducedTokens * kTileRows];
  let_next_kernel_start();
  const TileIndex tile(blockIdx.x, problem.shape.row_tiles, problem.shape.tokens, tiling.tile_tokens);
  const Epilogue epilogue(problem, tile.row_tile);
  const int tile_floats = tiling.tile_tokens * kTileRows;
  const int begin = blockIdx.y * kReducedTokens;
  const float* own = partial_sums + blockIdx.x * tiling.splits * tile_floats + begin * kTileRows + threadIdx.x * 4;
  wait_for_earlier_kernels();
  store_quad<true>({staged}, threadIdx.x * 4, 4, add_splits(own, own + tile_floats, tiling.splits - 1, tile_floats));
  __syncthreads();
  const int first_token = tile.first_token + begin;
  epilogue.run<kRun>(staged, first_token, min(kReducedTokens, problem.shape.tokens - first_token), kMaxThreads);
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
  const int token_groups = ceil_div(std::min(tiling.tile_tokens, problem.shape.tokens), kReducedTokens);
  launcher.overlapped(reduce_splits,
                      {.blocks = dim3(tiles, token_groups), .threads = kMaxThreads, .shared_percent = 100}, problem,
                      tiling, partial_sums);
}

}  // namespace opsmith::inference::gemm
