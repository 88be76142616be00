// Lists a grouped GEMM's tiles from the ends of the experts' slots, so that the host need not read those, and an expert
// with no slots has no tiles. Every block counts all experts' tiles, and then a thread finds one tile.
#include "common/warp_gemm.cuh"
#include "cuda/gemm/problem.cuh"

namespace opsmith::inference::gemm {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    list_tiles(const __grid_constant__ Problem problem, const Tiling tiling, int row_tiles, int step, int token_tiles) {
  __shared__ int first_slots[kMaxExperts + 1];
  __shared__ int first_tiles[kMaxExperts + 1];  // of tokens
  const Grouping& grouping = problem.grouping;
  const int experts = grouping.matrices.experts;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  // The ends may be a caller's. Whatever they are, no tile lies outside the slots, or past the list.
  for (int expert = threadIdx.x; expert < experts; expert += kThreads)
    first_slots[expert + 1] = static_cast<int>(std::clamp<int64_t>(grouping.ends[expert], 0, problem.shape.tokens));
  if (threadIdx.x == 0) first_slots[0] = first_tiles[0] = 0;
  __syncthreads();
  const auto slots_of = [&](int expert) { return max(first_slots[expert + 1] - first_slots[expert], 0); };
  if (threadIdx.x < kWarpSize) {
    for (int expert = lane_index(), earlier = 0; expert < round_up(experts, kWarpSize); expert += kWarpSize) {
      int sum = expert < experts ? ceil_div(slots_of(expert), tiling.tile_tokens) : 0;
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int below = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane_index() >= distance) sum += below;
      }
      first_tiles[expert + 1] = min(earlier + sum, token_tiles);
      earlier += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
    }
  }
  __syncthreads();

  const int tile = blockIdx.x * kThreads + threadIdx.x;
  if (tile == 0) *grouping.tile_count = first_tiles[experts] * row_tiles;
  if (tile >= first_tiles[experts] * row_tiles) return;
  int expert = 0;
  for (int distance = kMaxExperts / 2; distance > 0; distance /= 2) {
    if (expert + distance < experts && first_tiles[expert + distance] * row_tiles <= tile) expert += distance;
  }
  TileIndex index = tile_of_group(tile - first_tiles[expert] * row_tiles, row_tiles, first_slots[expert],
                                  slots_of(expert), tiling, step);
  index.expert = expert;
  grouping.tiles[tile] = index;
}

}  // namespace

void launch_tile_list(const Launcher& launcher, const Problem& problem, const Tiling& tiling, int row_tiles, int step) {
  const int token_tiles = problem.shape.token_tiles(tiling.tile_tokens);
  const auto blocks = static_cast<unsigned>(ceil_div(token_tiles * row_tiles, kThreads));
  launcher.overlapped(list_tiles, {.blocks = blocks, .threads = kThreads, .shared_percent = 100}, problem, tiling,
                      row_tiles, step, token_tiles);
}

}  // namespace opsmith::inference::gemm
