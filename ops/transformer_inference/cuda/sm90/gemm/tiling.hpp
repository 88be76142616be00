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

// Stream-K, for a last wave that would leave clusters idle. Those multiply the last k-tiles of its units instead, and
// hand the sums to the units' owners through the workspace. They do so before any other work, so an owner seldom waits:
//
//     cluster 0   | 3 | 4 | unit 0      |
//     cluster 1   | unit 1      | unit 3 |
//     cluster 2   | unit 2      | unit 4 |
struct StreamK {
  int units = 0;    // of the last wave; 0 without stream-K
  int helpers = 0;  // the first clusters of the grid, so that they start before any that waits for them
  int k_tiles = 0;  // that they take from each split
};

struct Tiling : gemm::Tiling {
  // 2 if blocks work in pairs, on neighbouring row tiles. Each then loads half their inputs for both (TMA multicast).
  int sharers;
  int units;     // tiles, or pairs of them; an upper bound if grouped
  int clusters;  // in the grid. Each takes one unit after another
  StreamK stream_k{};

  OPSMITH_INLINE int cluster() const { return splits * sharers; }
};

enum class Share { kWhole, kHelpers, kOwners };

// What a block multiplies in one main loop.
struct Work {
  int unit;
  KRange k_tiles;
  Share share;
};

// The work of one block, in order.
class Schedule {
 public:
  OPSMITH_INLINE Schedule(const Tiling& tiling, int units, int cluster, KRange k_tiles)
      : tiling_(tiling), cluster_(cluster), k_tiles_(k_tiles) {
    const StreamK& stream_k = tiling.stream_k;
    const auto turns = [&](int total, int takers) {
      return cluster >= total ? 0 : total <= takers ? 1 : static_cast<int>(ceil_div<unsigned>(total - cluster, takers));
    };
    if (cluster < stream_k.helpers) helped_ = turns(stream_k.units, stream_k.helpers);
    count_ = helped_ + turns(units - stream_k.units, tiling.clusters) + (is_owner() ? 1 : 0);
  }

  OPSMITH_INLINE int count() const { return count_; }

  OPSMITH_INLINE Work operator[](int number) const {
    const StreamK& stream_k = tiling_.stream_k;
    Work work{cluster_ + (number - helped_) * tiling_.clusters, k_tiles_, Share::kWhole};
    if (number < helped_) {
      work.unit = tiling_.units - stream_k.units + cluster_ + number * stream_k.helpers;
      work.k_tiles.first += k_tiles_.count - stream_k.k_tiles;
      work.k_tiles.count = stream_k.k_tiles;
      work.share = Share::kHelpers;
    } else if (is_owner() && number == count_ - 1) {
      work.unit = tiling_.units - tiling_.clusters + cluster_;
      work.k_tiles.count -= stream_k.k_tiles;
      work.share = Share::kOwners;
    }
    return work;
  }

 private:
  OPSMITH_INLINE bool is_owner() const { return cluster_ >= tiling_.clusters - tiling_.stream_k.units; }

  const Tiling& tiling_;
  int cluster_;
  KRange k_tiles_;
  int helped_ = 0;
  int count_;
};

// In the workspace, each block's handed sums follow a cache line with their flag.
inline constexpr int kFlagBytes = 128;

OPSMITH_INLINE int handed_bytes(const Shape& shape, const Tiling& tiling) {
  return kFlagBytes + shape.staged_bytes(tiling.tile_tokens);
}

inline int stages_beside_sums(const Shape& shape, int tile_tokens) {
  return std::min((kRingBytes - shape.staged_bytes(tile_tokens)) / shape.stage_bytes(tile_tokens), kMaxStages);
}

// Blocks are persistent, unless their staged sums would leave the ring too few stages.
inline Tiling tiling_of(const Shape& shape, const Clusters& clusters, int tile_tokens, int splits, int sharers) {
  constexpr int kMinStages = 3;
  constexpr int kMaxGridHeight = 65535;
  const int units = ceil_div(shape.row_tiles, sharers) * shape.token_tiles(tile_tokens);
  const int stage_bytes = shape.stage_bytes(tile_tokens);
  Tiling tiling{
      {tile_tokens, splits, ceil_div(shape.k_tiles, splits), kRingBytes / stage_bytes, 1}, sharers, units, units};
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

// The same tiling with stream-K, if that shortens it. Each helper has `lag` k-tiles fewer than an owner.
inline Tiling streamed(const Shape& shape, const Clusters& clusters, Tiling tiling, int lag) {
  const int resident = clusters[tiling.cluster()];
  const int units = tiling.units % resident;
  if (units == 0 || shape.is_scaled) return tiling;
  const int each = ceil_div(units, resident - units);
  const int k_tiles = (KRange(shape, tiling, tiling.splits - 1).count - lag) / (each + 1);
  if (k_tiles < 2) return tiling;
  tiling.stream_k = {units, ceil_div(units, each), k_tiles};
  tiling.clusters = std::min(tiling.units + tiling.stream_k.helpers, resident);
  tiling.stages = stages_beside_sums(shape, tiling.tile_tokens);
  return tiling;
}

OPSMITH_INLINE int token_step(const Shape& shape) { return shape.is_scaled ? 2 * kTokenStep : kTokenStep; }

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

// A tile costs only the width that its tokens need, but a wide one leaves fewer stages.
inline Tiling tile_groups(const Shape& shape, const GpuLimits& gpu, const Clusters& clusters) {
  const int tokens = std::min(widest_tile(shape), round_up(shape.large_group(), token_step(shape)));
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
