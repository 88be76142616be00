// Routing: each token's top-k, and a counting sort of the picks by expert.
//
// A block takes a tile of 64 tokens, a warp at a time, and sets a bit for each in its experts' masks. The bits below a
// token's own are its rank in the tile, so the order of the atomics does not matter. One tile finishes by itself. With
// more, a second kernel adds up their counts, and a third turns the ranks into slots.
#include "backend.hpp"
#include "cuda/moe/moe.cuh"
#include "cuda/moe/top_k.cuh"

namespace opsmith::inference {
namespace moe {
namespace {

constexpr int kTileTokens = 64;
constexpr int kPlaceThreads = 256;

// Of a tile. Many experts need the registers that fewer warps leave.
constexpr int warps_for(int experts) { return experts <= kFewExperts ? 32 : 16; }

// By one warp. It turns each expert's count into its first slot.
__device__ __forceinline__ void add_up_experts(int* counts, const Routes& routes) {
  int before = 0;
#pragma unroll 4
  for (int first = 0; first < routes.experts; first += kWarpSize) {
    const int expert = first + threadIdx.x;
    const int count = expert < routes.experts ? counts[expert] : 0;
    const int through = scan_lanes(count);
    if (expert < routes.experts) {
      counts[expert] = before + through - count;
      routes.ends[expert] = before + through;
    }
    before += __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
}

// `tile_counts` is [tiles, experts]. With several tiles, a pick's slot stands for expert * kTileTokens + rank.
template <int Experts>
__global__ void __launch_bounds__(warps_for(Experts) * kWarpSize, 1) route_tile(const Routing job, int* tile_counts) {
  constexpr int kWarps = warps_for(Experts);
  constexpr int kWarpTokens = kTileTokens / kWarps;
  extern __shared__ uint2 routing_masks[];
  let_next_kernel_start();
  const Routes& routes = job.routes;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const auto bit_of = [&](int turn) { return turn * kWarps + warp; };
  const auto token_of = [&](int turn) { return int64_t{blockIdx.x} * kTileTokens + bit_of(turn); };
  for (int expert = threadIdx.x; expert < routes.experts; expert += blockDim.x) routing_masks[expert] = {};
  __syncthreads();
  wait_for_earlier_kernels();

  int experts[kWarpTokens];
#pragma unroll
  for (int& expert : experts) expert = kMaxExperts;
#pragma unroll 1
  for (int turn = 0; turn < kWarpTokens && token_of(turn) < routes.tokens; ++turn) {
    const Pick pick = pick_experts<Experts / kWarpSize>(job, token_of(turn), routes.top_k);
    if (lane >= routes.top_k) continue;
#pragma unroll
    for (int index = 0; index < kWarpTokens; ++index) experts[index] = index == turn ? pick.expert : experts[index];
    routes.weights[token_of(turn) * routes.top_k + lane] = pick.weight;
    atomicOr(&routing_masks[pick.expert].x + bit_of(turn) / 32, 1U << bit_of(turn) % 32);
  }
  __syncthreads();

  const bool is_alone = gridDim.x == 1;
  int* counts = is_alone ? reinterpret_cast<int*>(routing_masks + routes.experts)
                         : tile_counts + int64_t{blockIdx.x} * routes.experts;
  for (int expert = threadIdx.x; expert < routes.experts; expert += blockDim.x)
    counts[expert] = __popc(routing_masks[expert].x) + __popc(routing_masks[expert].y);
  __syncthreads();
  if (is_alone && warp == 0) add_up_experts(counts, routes);
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kWarpTokens; ++turn) {
    if (experts[turn] == kMaxExperts) continue;
    const uint64_t below = (uint64_t{1} << bit_of(turn)) - 1;
    const int rank = __popcll(reinterpret_bits<uint64_t>(routing_masks[experts[turn]]) & below);
    const int slot = rank + (is_alone ? counts[experts[turn]] : experts[turn] * kTileTokens);
    routes.slots[token_of(turn) * routes.top_k + lane] = slot;
    if (is_alone) routes.slot_tokens[slot] = static_cast<int>(token_of(turn));
  }
}

// One block, with a thread for each expert. A tile's count becomes that of the tiles before it.
__global__ void __launch_bounds__(kMaxExperts) add_up_tiles(const Routes routes, int* tile_counts, int tiles) {
  constexpr int kTogether = 16;
  __shared__ int totals[kMaxExperts];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  int total = 0;
#pragma unroll 1
  for (int first = 0; threadIdx.x < routes.experts && first < tiles; first += kTogether) {
    int* own = tile_counts + int64_t{first} * routes.experts + threadIdx.x;
    int counts[kTogether];
#pragma unroll
    for (int index = 0; index < kTogether; ++index)
      counts[index] = first + index < tiles ? own[index * routes.experts] : 0;
#pragma unroll
    for (int index = 0; index < kTogether; ++index) {
      if (first + index < tiles) own[index * routes.experts] = total;
      total += counts[index];
    }
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x < kWarpSize) add_up_experts(totals, routes);
}

// A thread for each pick.
__global__ void place_picks(const Routes routes, const int* tile_counts) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t pick = int64_t{blockIdx.x} * kPlaceThreads + threadIdx.x;
  const int64_t token = pick / routes.top_k;
  if (token >= routes.tokens) return;
  const int expert = routes.slots[pick] / kTileTokens;
  const int64_t slot = (expert == 0 ? 0 : routes.ends[expert - 1]) +
                       tile_counts[token / kTileTokens * routes.experts + expert] + routes.slots[pick] % kTileTokens;
  routes.slots[pick] = static_cast<int>(slot);
  routes.slot_tokens[slot] = static_cast<int>(token);
}

}  // namespace

void launch_routing(const Launcher& launcher, const Routing& job, float* room) {
  const Routes& routes = job.routes;
  const auto tiles = static_cast<int>(ceil_div<int64_t>(routes.tokens, kTileTokens));
  auto* tile_counts = reinterpret_cast<int*>(room);
  // They ask for shared memory as the products do, so that they can share a multiprocessor with those.
  const auto grid = [](int64_t blocks, int64_t threads, size_t shared_bytes = 0) {
    return Grid{.blocks = static_cast<unsigned>(blocks),
                .threads = static_cast<unsigned>(threads),
                .shared_bytes = static_cast<unsigned>(shared_bytes),
                .shared_percent = 100};
  };
  launcher.overlapped(routes.experts <= kFewExperts ? route_tile<kFewExperts> : route_tile<kMaxExperts>,
                      grid(tiles, std::min<int64_t>(routes.tokens, warps_for(routes.experts)) * kWarpSize,
                           routes.experts * (sizeof(uint2) + sizeof(int))),
                      job, tile_counts);
  if (tiles == 1) return;
  Launcher next = launcher;
  next.may_overlap = true;
  next.overlapped(add_up_tiles, grid(1, round_up(routes.experts, kWarpSize)), routes, tile_counts, tiles);
  next.overlapped(place_picks, grid(ceil_div<int64_t>(routes.tokens * routes.top_k, kPlaceThreads), kPlaceThreads),
                  routes, tile_counts);
}

}  // namespace moe

int64_t routing_workspace(int64_t tokens, int32_t experts, int32_t /*top_k*/) {
  return tokens <= moe::kTileTokens ? 0 : round_up(ceil_div<int64_t>(tokens, moe::kTileTokens) * experts, 4);
}

void run(const Context& context, const Routing& job, float* workspace) {
  moe::launch_routing(Launcher(context), job, workspace);
}

}  // namespace opsmith::inference
