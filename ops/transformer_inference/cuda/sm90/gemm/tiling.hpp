// How Hopper's GEMM is cut up and laid in shared memory: a pure function of its shape and of the GPU's size.
#pragma once

#include <numeric>

#include "cuda/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

inline constexpr int kMaxRingStages = 8;
inline constexpr int kBarrierBytes = 256;

struct Plan : Tiling {
  int multicast;   // 2 if a cluster is two tiles that share the loading of their tokens, else 1. Never with split-K
  int ring_bytes;  // the staged sums lie at its end
  int blocks;
};

// Registers allow two blocks on a multiprocessor if their sums are few.
constexpr int blocks_that_fit(int tile_tokens, bool decodes) { return tile_tokens <= (decodes ? 0 : 128) ? 2 : 1; }

inline Plan plan_of(const Shape& shape, const Gpu& gpu, int tile_tokens, int splits, int multicast, int resident) {
  constexpr int kReservedBytes = 1024;  // for each block, by the system
  const int ring_bytes =
      ((gpu.shared_bytes + kReservedBytes) / resident - kReservedBytes - kBarrierBytes) / 1024 * 1024;
  const int stages = std::min(ring_bytes / shape.stage_bytes(tile_tokens), kMaxRingStages);
  const int64_t tiles = int64_t{ceil_div(shape.row_tiles, multicast)} * ceil_div(shape.tokens, tile_tokens);
  const int64_t blocks =
      splits > 1 ? tiles * splits : std::min<int64_t>(tiles, gpu.multiprocessors * resident / multicast) * multicast;
  return {{tile_tokens, splits, stages}, multicast, ring_bytes, static_cast<int>(blocks)};
}

// Whether all clusters run at once. A cluster lies within one GPC, which has an even number of multiprocessors, up
// to 18.
inline bool is_one_wave(int64_t tiles, int splits, const Gpu& gpu) {
  const int left_over = ceil_div(gpu.multiprocessors, 18) * (splits - std::gcd(splits, 2));
  return tiles * splits <= gpu.multiprocessors - left_over;
}

// In nanoseconds, by a model that was fitted to an H200. Only the order among tilings matters.
inline int64_t estimated_time(const Shape& shape, const Gpu& gpu, int tile_tokens, int splits) {
  constexpr int kMemoryBytes = 3800;  // in a nanosecond
  const int64_t waves = ceil_div<int64_t>(tiles_of(shape, tile_tokens), gpu.multiprocessors);
  const int k_tile = shape.decodes ? 400 + 4 * tile_tokens : std::max(120 + 2 * tile_tokens, 240);
  const int64_t products = waves * ceil_div(shape.k_tiles, splits) * k_tile;
  const int64_t reading = int64_t{shape.row_tiles} * shape.k_tiles * 2 * shape.weight_panel_bytes() / kMemoryBytes;
  const int64_t epilogues = waves * 8 * tile_tokens / splits + (splits - 1) * (600 + 6 * tile_tokens);
  return std::max(products, reading) + products / 8 + epilogues;
}

inline Plan plan(const Shape& shape, const Gpu& gpu) {
  int best_tokens = 64;
  int best_splits = 1;
  for (int tile_tokens = 64; tile_tokens <= (shape.decodes ? 128 : 256); tile_tokens *= 2) {
    for (int splits = 1; splits <= std::min(kMaxSplits, shape.k_tiles); ++splits) {
      if (splits > 1 && !is_one_wave(tiles_of(shape, tile_tokens), splits, gpu)) continue;
      if (estimated_time(shape, gpu, tile_tokens, splits) >= estimated_time(shape, gpu, best_tokens, best_splits))
        continue;
      best_tokens = tile_tokens;
      best_splits = splits;
    }
  }
  return plan_of(shape, gpu, best_tokens, best_splits, 1, 1);
}

}  // namespace opsmith::inference::gemm::sm90
