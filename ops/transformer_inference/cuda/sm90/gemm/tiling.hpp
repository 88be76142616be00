// How Hopper's GEMM is cut up and laid in shared memory.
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
  int multicast;
  int units;     // tiles, or pairs of them; an upper bound if grouped
  int clusters;  // in the grid. Each takes one unit after another
  StreamK stream_k{};

  OPSMITH_INLINE int cluster() const { return splits * multicast; }
};

OPSMITH_INLINE int token_step(const Shape& shape) { return shape.is_scaled ? 2 * kTokenStep : kTokenStep; }

// In the workspace, each block's handed sums follow a cache line with their flag.
inline constexpr int kFlagBytes = 128;

OPSMITH_INLINE int handed_bytes(const Shape& shape, const Tiling& tiling) {
  return kFlagBytes + shape.staged_bytes(tiling.tile_tokens);
}

}  // namespace opsmith::inference::gemm::sm90
