// How a GEMM is cut up: a pure function of its shape and of the GPU's size.
//
// A block computes a tile of 128 weight rows by some tokens, 64 columns (a k-tile) at a time. A k-tile of both
// operands is one stage of a ring in shared memory. Where the tiles are too few to fill the GPU, several blocks share a
// tile's columns (split-K), and their partial sums are added in a fixed order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/gpu_limits.hpp"
#include "common/host_device.hpp"

namespace opsmith::inference::gemm {

inline constexpr int kPanelRows = 64;
inline constexpr int kTileRows = 2 * kPanelRows;
inline constexpr int kTileColumns = 64;
inline constexpr int kPanelBytes = kPanelRows * kTileColumns * 2;  // of 16-bit numbers
inline constexpr int kMaxSplits = 8;

// The most partial sums that the portable kernel leaves in the workspace.
inline constexpr int64_t kMaxPartialSums = int64_t{1} << 22;

struct Shape {
  int tokens;
  int row_tiles;
  int k_tiles;
  int weight_bits;
  int input_parts;  // 2 if each input is a leading part and a remainder
  // Whether the weights are decoded into float16 and each k-tile's sums are scaled. Otherwise they go to the tensor
  // cores as they are.
  bool decodes;

  OPSMITH_INLINE int weight_panel_bytes() const { return kPanelBytes / 16 * weight_bits; }
  OPSMITH_INLINE int stage_bytes(int tile_tokens) const {
    return 2 * weight_panel_bytes() + input_parts * tile_tokens / kPanelRows * kPanelBytes;
  }
};

struct Tiling {
  int tile_tokens;  // a multiple of 64
  int splits;
  int stages;
};

// The k-tiles of one split.
struct KRange {
  int first;
  int count;

  OPSMITH_INLINE KRange(const Shape& shape, int split, int splits)
      : first(shape.k_tiles * split / splits), count(shape.k_tiles * (split + 1) / splits - first) {}
};

// The tiles in the order in which they run. A band of tokens goes through all the weights before the next starts, so
// that the blocks which run together cover a square, and find one another's operands in the L2 cache.
struct TileIndex {
  int row_tile;
  int first_token;

  OPSMITH_INLINE TileIndex(int tile, int row_tiles, int tokens, int tile_tokens) {
    constexpr int kBandTokens = 2048;
    const int band_tiles = kBandTokens / tile_tokens;
    const int band = tile / (band_tiles * row_tiles);
    const int within = tile % (band_tiles * row_tiles);
    const int left = ceil_div(tokens, tile_tokens) - band * band_tiles;
    const int width = left < band_tiles ? left : band_tiles;
    row_tile = within / width;
    first_token = (band * band_tiles + within % width) * tile_tokens;
  }
};

inline int64_t tiles_of(const Shape& shape, int tile_tokens) {
  return int64_t{shape.row_tiles} * ceil_div(shape.tokens, tile_tokens);
}

// As many splits as `blocks` allow, so long as each has a few k-tiles.
inline int splits_for(const Shape& shape, int tile_tokens, int64_t blocks) {
  constexpr int kMinKTiles = 4;
  const int64_t wanted = std::min<int64_t>(blocks / tiles_of(shape, tile_tokens), shape.k_tiles / kMinKTiles);
  return static_cast<int>(std::clamp<int64_t>(wanted, 1, kMaxSplits));
}

// The portable kernel: a block has four warps for each 64 tokens.
inline constexpr int kWarpTokens = 64;
inline constexpr int kMaxStages = 4;

inline Tiling tile(const Shape& shape, const GpuLimits& gpu) {
  // Registers allow a multiprocessor one wide block or two narrow ones. A lone block overlaps its loads with its
  // products only if it has cp.async and two stages.
  const bool is_wide = shape.tokens > kWarpTokens && gpu.has_async_copy() &&
                       2 * shape.stage_bytes(2 * kWarpTokens) <= gpu.block_shared_bytes &&
                       tiles_of(shape, 2 * kWarpTokens) * kMaxSplits >= gpu.multiprocessors;
  const int tile_tokens = is_wide ? 2 * kWarpTokens : kWarpTokens;
  const int stage_bytes = shape.stage_bytes(tile_tokens);
  const int half = gpu.block_shared_bytes / 2 - 1024;
  const bool fits_twice = !is_wide && (!gpu.has_async_copy() || half >= 3 * stage_bytes);
  const int stages = std::min((fits_twice ? half : gpu.block_shared_bytes) / stage_bytes, kMaxStages);
  const int64_t blocks = int64_t{gpu.multiprocessors} * (fits_twice ? 2 : 1);
  return {tile_tokens, splits_for(shape, tile_tokens, std::min(blocks, kMaxPartialSums / (kTileRows * tile_tokens))),
          gpu.has_async_copy() ? stages : 1};
}

}  // namespace opsmith::inference::gemm
