// The portable GEMM, from sm_75 up: cp.async fills a ring of k-tiles, and eight warps multiply them with mma.sync.
//
// With split-K, each block leaves its sums in the workspace, and a second kernel adds them and runs the epilogue.
#include "cuda/gemm/main_loops.cuh"

namespace opsmith::inference::gemm::portable {
namespace {

// The main loops are shared out among a few kernels, since ptxas schedules all of a kernel for few registers if any
// part is short of them.
enum class Method { kFloats, kInt4, kOthers };

// Calls body(Operand{}). sm_75 has bfloat16 only as scaled weights.
template <class Body>
__device__ __forceinline__ void with_operand(const Block& block, Body body) {
  if constexpr (kHasAsyncCopy) {
    if (block.problem.inputs.type == Type::kBfloat16) return body(Bfloat16{});
  }
  body(Float16{});
}

template <Weights Stored>
__device__ __forceinline__ void multiply_in_any_width(const Block& block) {
  with_operand(block, [&]<class Operand>(Operand) {
    // Beside int4, a GeForce card's tensor cores are the limit even for 64 tokens, and many experts have far fewer.
    if constexpr (Stored == Weights::kInt4) {
      if (block.tile.tokens <= kTokenStep / 2) return multiply_pipelined<Operand, Stored, kTokenStep / 2>(block);
    }
    if (block.tile.tokens <= kTokenStep) return multiply_pipelined<Operand, Stored, kTokenStep>(block);
    if (block.tile.tokens <= 2 * kTokenStep) return multiply_pipelined<Operand, Stored, 2 * kTokenStep>(block);
    multiply_pipelined<Operand, Stored, widest_tile(kHasAsyncCopy, Stored == Weights::kInt4)>(block);
  });
}

// It has no tokens if a grouped GEMM's tiles are fewer than its blocks.
__device__ __forceinline__ TileIndex own_tile(const Problem& problem, const Tiling& tiling) {
  const Shape& shape = problem.shape;
  if (!shape.is_grouped()) return {blockIdx.x, static_cast<unsigned>(shape.row_tiles), shape.tokens, tiling};
  wait_for_earlier_kernels();
  const TileIndex tile = problem.grouping.tiles[blockIdx.x];
  return blockIdx.x < *problem.grouping.tile_count ? tile : TileIndex{};
}

template <Method How>
__global__ void __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ Problem problem, const __grid_constant__ Tiling tiling, char* partial_sums) {
  extern __shared__ __align__(128) char shared[];
  let_next_kernel_start();
  const Block block{problem, tiling, kept_in_register(shared), own_tile(problem, tiling)};
  if (block.tile.tokens == 0) return;
  if constexpr (How == Method::kFloats) {
    block.linear().column_major ? multiply_in_any_width<Weights::kColumnMajor>(block)
                                : multiply_in_any_width<Weights::kRowMajor>(block);
  } else if constexpr (How == Method::kInt4) {
    multiply_in_any_width<Weights::kInt4>(block);
  } else if (problem.shape.is_scaled) {
    multiply_scaled(block);
  } else {
    with_operand(block, [&]<class Operand>(Operand) { multiply_wide_codes<Operand>(block); });
  }

  if (tiling.splits > 1) {
    char* to =
        partial_sums + (blockIdx.x * tiling.splits + blockIdx.y) * problem.shape.staged_bytes(tiling.tile_tokens);
    __syncthreads();
#pragma unroll 4
    for (int byte = threadIdx.x * 16; byte < problem.shape.staged_bytes(block.tile.tokens); byte += kThreads * 16)
      *reinterpret_cast<uint4*>(to + byte) = *reinterpret_cast<const uint4*>(block.ring() + byte);
    return;
  }
  prefetch_residual(problem.job, block.tile, 0, block.tile.tokens, threadIdx.x, kThreads);
  block.constants().fetch(problem, block.tile, 0, block.tile.tokens, block.warp, kWarps);
  __syncthreads();
  Epilogue<How != Method::kOthers>(problem, block.constants(), block.warp, kWarps).run(block.ring());
}

constexpr int kReducedTokens = 16;  // by one block

__global__ void __launch_bounds__(kThreads)
    reduce_splits(const __grid_constant__ Problem problem, const Tiling tiling, const char* partial_sums) {
  __shared__ TileConstants constants;
  __shared__ __align__(16) char staged[kReducedTokens * kTileRows * sizeof(float)];
  let_next_kernel_start();
  const Shape& shape = problem.shape;
  TileIndex tile(blockIdx.x, shape.row_tiles, shape.tokens, tiling);
  const int begin = blockIdx.y * kReducedTokens;
  tile.first_token += begin;
  tile.tokens = min(tile.tokens - begin, kReducedTokens);
  wait_for_earlier_kernels();
  with_element(problem.staged_type(), [&](auto element) {
    add_splits<decltype(element)>(
        staged, shape.staged_bytes(tile.tokens), tiling.splits, threadIdx.x, kThreads, [&](int split) {
          return partial_sums + shape.staged_bytes((blockIdx.x * tiling.splits + split) * tiling.tile_tokens + begin);
        });
  });
  constants.fetch(problem, tile, 0, tile.tokens, warp_index(), kWarps);
  __syncthreads();
  Epilogue<false>(problem, constants, warp_index(), kWarps).run(staged);
}

}  // namespace

void launch(Launcher launcher, const Problem& problem, const Tiling& tiling, float* partial_sums) {
  const Shape& shape = problem.shape;
  if (shape.is_grouped()) {
    launch_tile_list(launcher, problem, tiling, shape.row_tiles, tiling.tile_tokens);
    launcher.may_overlap = true;
  }
  const auto tiles = static_cast<unsigned>(shape.tiles(tiling.tile_tokens));
  const Grid grid{.blocks = dim3(tiles, tiling.splits),
                  .threads = kThreads,
                  .shared_bytes = static_cast<unsigned>(shared_bytes(shape, tiling)),
                  .shared_percent = 100};
  const auto kernel = shape.is_scaled           ? gemm<Method::kOthers>
                      : shape.weight_bits == 16 ? gemm<Method::kFloats>
                      : shape.weight_bits == 4  ? gemm<Method::kInt4>
                                                : gemm<Method::kOthers>;
  auto* bytes = reinterpret_cast<char*>(partial_sums);
  launcher.overlapped(kernel, grid, problem, tiling, bytes);
  if (tiling.splits == 1) return;
  launcher.may_overlap = true;
  const int token_groups = ceil_div(std::min(tiling.tile_tokens, shape.tokens), kReducedTokens);
  launcher.overlapped(reduce_splits, {.blocks = dim3(tiles, token_groups), .threads = kThreads, .shared_percent = 100},
                      problem, tiling, bytes);
}

}  // namespace opsmith::inference::gemm::portable
