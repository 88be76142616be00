// How Hopper's GEMM is cut up and laid in shared memory: a pure function of its shape and of the GPU's size.
#pragma once

#include <numeric>

#include "cuda/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

// Every Hopper GPU has 227 KB. The rest is for the barriers, and for blocks of the prologue that runs alongside.
inline constexpr int kRingBytes = 224 * 1024;
inline constexpr int kBarrierBytes = 256;
inline constexpr int kMaxRingStages = 8;

// Two-part inputs need a second set of sums in registers.
constexpr int max_tile_tokens(int input_parts) { return 256 / input_parts; }

// How many of a tile's tokens each split finishes.
OPSMITH_INLINE int share_of(int tokens, int splits) { return ceil_div(tokens, 8 * splits) * 8; }

// The ring must hold a block's own sums and its share of the others'. All clusters must run at once, and each lies
// within a GPC, which has an even number of multiprocessors, up to 18.
inline bool can_split(const Shape& shape, const GpuLimits& gpu, int tile_tokens, int splits) {
  const int left_over = ceil_div(gpu.multiprocessors, 18) * (splits - std::gcd(splits, 2));
  return splits <= shape.k_tiles && tiles_of(shape, tile_tokens) * splits <= gpu.multiprocessors - left_over &&
         (tile_tokens + (splits - 1) * share_of(tile_tokens, splits)) * kTileRows * 4 <= kRingBytes;
}

inline Tiling tiling_of(const Shape& shape, int tile_tokens, int splits) {
  return {tile_tokens, splits, std::min(kRingBytes / shape.stage_bytes(tile_tokens), kMaxRingStages)};
}

// In nanoseconds, by a model that was fitted to an H200. Only the order among tilings matters.
inline int64_t estimated_time(const Shape& shape, const GpuLimits& gpu, const Tiling& tiling) {
  constexpr int kMemoryBytes = 3800;  // in a nanosecond
  const int tokens = tiling.tile_tokens;
  const int64_t waves = ceil_div<int64_t>(tiles_of(shape, tokens), gpu.multiprocessors);
  const int k_tile = (shape.decodes ? 220 : 120) + 2 * tokens * shape.input_parts;
  const int64_t products = waves * ceil_div(shape.k_tiles, tiling.splits) * k_tile;
  const int64_t reading = int64_t{shape.row_tiles} * shape.k_tiles * 2 * shape.weight_panel_bytes() / kMemoryBytes;
  const int64_t epilogues = waves * 8 * tokens / tiling.splits + (tiling.splits > 1 ? 500 + 12 * tokens : 0);
  return std::max(products, reading) + products / 8 + epilogues;
}

inline Tiling tile(const Shape& shape, const GpuLimits& gpu) {
  Tiling best = tiling_of(shape, 64, 1);
  for (int tile_tokens = 64; tile_tokens <= max_tile_tokens(shape.input_parts); tile_tokens *= 2) {
    for (int splits = 1; splits <= kMaxSplits; ++splits) {
      if (splits > 1 && !can_split(shape, gpu, tile_tokens, splits)) continue;
      const Tiling tiling = tiling_of(shape, tile_tokens, splits);
      if (estimated_time(shape, gpu, tiling) < estimated_time(shape, gpu, best)) best = tiling;
    }
  }
  return best;
}

}  // namespace opsmith::inference::gemm::sm90
