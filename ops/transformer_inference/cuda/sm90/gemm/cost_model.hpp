// Picks the tiling of Hopper's GEMM: a pure function of its shape and of the GPU's size.
#pragma once

#include <utility>

#include "cuda/sm90/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

inline int stages_beside_sums(const Shape& shape, int tile_tokens) {
  return std::min((kRingBytes - shape.staged_bytes(tile_tokens)) / shape.stage_bytes(tile_tokens), kMaxStages);
}

// Blocks are persistent, unless their staged sums would leave the ring too few stages.
inline Tiling tiling_of(const Shape& shape, const Clusters& clusters, int tile_tokens, int splits, int multicast) {
  constexpr int kMinStages = 3;
  constexpr int kMaxGridHeight = 65535;
  const int units = ceil_div(shape.row_tiles, multicast) * shape.token_tiles(tile_tokens);
  const int stage_bytes = shape.stage_bytes(tile_tokens);
  Tiling tiling{
      {tile_tokens, splits, ceil_div(shape.k_tiles, splits), kRingBytes / stage_bytes, 1}, multicast, units, units};
  if (units > clusters[tiling.cluster()] && splits == 1) {
    const int stages = stages_beside_sums(shape, tile_tokens);
    if (stages >= kMinStages || units > kMaxGridHeight) {
      tiling.clusters = clusters[tiling.cluster()];
      tiling.stages = stages;
    }
  }
  tiling.stages = std::min(tiling.stages, kMaxStages);
  return tiling;
}

// The same tiling with stream-K, if that shortens it.
inline Tiling streamed(const Shape& shape, const Clusters& clusters, Tiling tiling) {
  constexpr int kHandoverTokens = 750;  // it takes as long as one k-tile of so many
  const int resident = clusters[tiling.cluster()];
  const int units = tiling.units % resident;
  if (units == 0 || shape.is_scaled) return tiling;
  const int each = ceil_div(units, resident - units);
  // In a single wave, the helpers must be done that much sooner than the owners.
  const int lead = tiling.units > resident ? 0 : kHandoverTokens / std::max(tiling.tile_tokens, 125);
  const int k_tiles = (KRange(shape, tiling, tiling.splits - 1).count - lead) / (each + 1);
  if (k_tiles < 2) return tiling;
  tiling.stream_k = {units, ceil_div(units, each), k_tiles};
  tiling.clusters = std::min(tiling.units + tiling.stream_k.helpers, resident);
  tiling.stages = stages_beside_sums(shape, tiling.tile_tokens);
  return tiling;
}

inline int widest_tile(const Shape& shape) {
  return shape.is_scaled ? kMaxScaledTokens : shape.coded() ? kMaxCodedTokens : kMaxTileTokens;
}

// The splits of a tile must run at the same time, and have no other.
inline bool fits(const Shape& shape, const Clusters& clusters, const Tiling& tiling) {
  return !tiling.has_empty_split(shape) && (tiling.splits == 1 || tiling.units <= clusters[tiling.cluster()]);
}

// In nanoseconds, by a model that was fitted to chains of GEMMs on an H200. Only the order among tilings matters.
inline int64_t estimated_time(const Shape& shape, const Clusters& clusters, const Tiling& tiling) {
  constexpr int kMemoryBytes = 5200;  // in a nanosecond, for the whole GPU; some weights load before the kernel's turn
  constexpr int kCacheBytes = 107;    // the same from the L2 cache, for each multiprocessor
  constexpr int kRestart = 460;       // between two main loops
  constexpr int kStart = 1000;        // of the next kernel, which only idle multiprocessors can hide
  constexpr int kPairing = 400;
  const StreamK& stream_k = tiling.stream_k;
  const int tokens = tiling.tile_tokens;
  const int resident = std::min(tiling.clusters, clusters[tiling.cluster()]);
  const int busy = resident * tiling.cluster();
  const int64_t waves = ceil_div(tiling.units, resident);
  const int helped = stream_k.units == 0 ? 0 : ceil_div(stream_k.units, stream_k.helpers);

  // A k-tile takes as long as the slowest of three things, which do not overlap perfectly.
  const auto [latency, decoding] = shape.is_scaled          ? std::pair{840, 320}
                                   : shape.weight_bits == 4 ? std::pair{290, 210}
                                   : shape.coded()          ? std::pair{410, 110}
                                                            : std::pair{230, 0};
  const int products = 2 * tokens * (shape.is_scaled ? 3 : 1) + decoding;
  const int fetching = shape.stage_bytes(tokens / tiling.multicast) * busy / (kCacheBytes * clusters[1]);
  const int k_tile = std::max({latency, products, fetching}) + (products + fetching) * 2 / 13;

  // Clocks fall as more multiprocessors work, so the mean counts beside the longest.
  const int64_t longest = waves * tiling.split_k_tiles - stream_k.k_tiles;
  const int64_t mean = int64_t{tiling.units} * tiling.split_k_tiles / resident;
  const int64_t main_loops = (3 * longest + 2 * mean) * k_tile / 5 + (waves - 1 + helped) * kRestart;
  const int64_t reading = int64_t{shape.row_tiles} * shape.k_tiles * 2 * shape.weight_panel_bytes() / kMemoryBytes;
  const int lead = (tiling.split_k_tiles - (helped + 1) * stream_k.k_tiles) * k_tile;
  const int handover = helped == 0 ? 0 : 50 + (waves > 1 ? 0 : std::max(0, 1900 + 9 * tokens / 2 - lead) * 2 / 3);
  const int reduction = tiling.splits == 1 ? 0 : 1100 + 60 * tiling.splits + 15 * tokens / 4;
  return std::max(main_loops, reading) + main_loops / 128 + handover + reduction + kStart * busy / clusters[1] +
         kPairing * tiling.multicast;
}

// A tile costs only the width that its tokens need, but a wide one leaves fewer stages.
inline Tiling tile_groups(const Shape& shape, const GpuLimits& gpu, const Clusters& clusters) {
  const int harmless = std::min(shape.max_group, 128);
  const int tokens = std::min(widest_tile(shape), round_up(std::max(shape.large_group(), harmless), token_step(shape)));
  // Pairs pay even for few tokens, since they read neighbouring weights at the same time.
  const bool shares = 2 * clusters[2] == clusters[1] && (shape.row_tiles % 2 == 0 || shape.row_tiles > 16);
  Tiling tiling = tiling_of(shape, clusters, tokens, 1, shares ? 2 : 1);
  tiling.band_tiles = band_tiles_of(shape, gpu, tokens);
  return tiling;
}

inline Tiling tile(const Shape& shape, const GpuLimits& gpu, const Clusters& clusters) {
  if (shape.is_grouped()) return tile_groups(shape, gpu, clusters);
  const int step = token_step(shape);
  const int widest = std::min(widest_tile(shape), shape.tokens + step - 1);
  Tiling best{};
  int64_t least = INT64_MAX;
  const auto consider = [&](const Tiling& tiling) {
    if (const int64_t time = estimated_time(shape, clusters, tiling); time < least) {
      least = time;
      best = tiling;
    }
  };
  for (int tokens = step; tokens <= widest; tokens += step) {
    for (int multicast = 1; multicast <= 2; ++multicast) {
      for (int splits = 1; splits * multicast <= kMaxCluster && splits <= shape.k_tiles; ++splits) {
        if (clusters[splits * multicast] == 0) break;
        const Tiling plain = tiling_of(shape, clusters, tokens, splits, multicast);
        if (!fits(shape, clusters, plain)) continue;
        consider(plain);
        if (const Tiling other = streamed(shape, clusters, plain); other.stream_k.units > 0) consider(other);
      }
    }
  }
  best.band_tiles = band_tiles_of(shape, gpu, best.tile_tokens);
  return best;
}

}  // namespace opsmith::inference::gemm::sm90
