// How Hopper's GEMM is cut up and laid in shared memory: a pure function of its shape and of the GPU's size.
#pragma once

#include <array>

#include "cuda/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

// Every Hopper GPU has 227 KB. The rest is for the epilogue's constants and the barriers.
inline constexpr int kRingBytes = 224 * 1024;
inline constexpr int kBarrierBytes = 256;
inline constexpr int kMaxStages = 14;
inline constexpr int kTokenStep = 32;
inline constexpr int kMaxCluster = 8;

// How many clusters of each size run at once. Each lies within a GPC, and chips differ in how large those are.
using Clusters = std::array<int, kMaxCluster + 1>;

// Decoding needs registers too.
inline constexpr int kMaxCodedTokens = 192;

struct Tiling : gemm::Tiling {
  // 2 if blocks work in pairs, on neighbouring row tiles. Each then loads half their inputs for both (TMA multicast).
  int sharers;
  int units;     // tiles, or pairs of them
  int clusters;  // in the grid. Each takes one unit after another

  OPSMITH_INLINE int cluster() const { return splits * sharers; }
};

// Blocks are persistent, unless their staged sums would leave the ring too few stages.
inline Tiling tiling_of(const Shape& shape, const Clusters& clusters, int tile_tokens, int splits, int sharers) {
  constexpr int kMinStages = 3;
  constexpr int kMaxGridHeight = 65535;
  const int units = ceil_div(shape.row_tiles, sharers) * ceil_div(shape.tokens, tile_tokens);
  const int stage_bytes = shape.stage_bytes(tile_tokens);
  Tiling tiling{
      {tile_tokens, splits, ceil_div(shape.k_tiles, splits), kRingBytes / stage_bytes, 1}, sharers, units, units};
  if (units > clusters[tiling.cluster()] && splits == 1) {
    const int stages = (kRingBytes - shape.staged_bytes(tile_tokens)) / stage_bytes;
    if (stages >= kMinStages || units > kMaxGridHeight) {
      tiling.clusters = clusters[tiling.cluster()];
      tiling.stages = stages;
    }
  }
  tiling.stages = std::min(tiling.stages, kMaxStages);
  return tiling;
}

inline int widest_tile(const Shape& shape) {
  return shape.is_scaled ? kMaxScaledTokens : shape.coded() ? kMaxCodedTokens : kMaxTileTokens;
}

// The splits of a tile must run at the same time, and have no other.
inline bool fits(const Shape& shape, const Clusters& clusters, const Tiling& tiling) {
  return !tiling.has_empty_split(shape) && (tiling.splits == 1 || tiling.units <= clusters[tiling.cluster()]);
}

// In nanoseconds, by a model that was fitted to an H200. Only the order among tilings matters.
inline int64_t estimated_time(const Shape& shape, const Clusters& clusters, const Tiling& tiling) {
  constexpr int kMemoryBytes = 4200;  // in a nanosecond, for the whole GPU
  constexpr int kCacheBytes = 75;     // the same from the L2 cache, for each multiprocessor
  const int tokens = tiling.tile_tokens;
  const int resident = std::min(tiling.units, clusters[tiling.cluster()]);
  const int64_t waves = ceil_div(tiling.units, resident);

  // A k-tile takes as long as the slowest of three things, which do not overlap perfectly.
  const int latency = shape.is_scaled || shape.weight_bits == 6 || shape.weight_bits == 8 ? 450
                      : shape.coded()                                                     ? 300
                                                                                          : 220;
  const int products = 2 * tokens * (shape.is_scaled ? 3 : 1) + (shape.weight_bits == 16 ? 0 : 115);
  const int fetching =
      shape.stage_bytes(tokens / tiling.sharers) * resident * tiling.cluster() / (kCacheBytes * clusters[1]);
  const int k_tile = std::max({latency, products, fetching}) + (products + fetching) / 8;

  const int64_t main_loops = waves * tiling.split_k_tiles * k_tile;
  const int64_t reading = int64_t{shape.row_tiles} * shape.k_tiles * 2 * shape.weight_panel_bytes() / kMemoryBytes;
  const int reduction = tiling.splits == 1 ? 0 : 300 + 175 * tiling.splits + 2 * tokens;
  return std::max(main_loops, reading) + main_loops / 32 + 17 * tokens / tiling.splits + reduction +
         40 * tiling.sharers;
}

inline Tiling tile(const Shape& shape, const GpuLimits& gpu, const Clusters& clusters) {
  const int step = shape.is_scaled ? 2 * kTokenStep : kTokenStep;
  const int widest = std::min(widest_tile(shape), shape.tokens + step - 1);
  Tiling best{};
  int64_t least = INT64_MAX;
  for (int tokens = step; tokens <= widest; tokens += step) {
    for (int sharers = 1; sharers <= 2; ++sharers) {
      for (int splits = 1; splits * sharers <= kMaxCluster && splits <= shape.k_tiles; ++splits) {
        if (clusters[splits * sharers] == 0) break;
        const Tiling tiling = tiling_of(shape, clusters, tokens, splits, sharers);
        if (!fits(shape, clusters, tiling)) continue;
        if (const int64_t time = estimated_time(shape, clusters, tiling); time < least) {
          least = time;
          best = tiling;
        }
      }
    }
  }
  best.band_tiles = band_tiles_of(shape, gpu, best.tile_tokens);
  return best;
}

}  // namespace opsmith::inference::gemm::sm90
