// How a GEMM is cut up: a pure function of its shape and of the GPU's size.
//
// A block computes a tile of 128 weight rows by up to 256 tokens, 64 columns (a k-tile) at a time. A k-tile of both
// operands is one stage of a ring in shared memory. Where the tiles are too few to fill the GPU, several blocks share a
// tile's columns (split-K), and their partial sums are added in a fixed order.
//
// In a grouped GEMM the tokens are slots, and each expert's have tiles of their own. Only the device knows how many.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "common/gpu_limits.hpp"
#include "common/host_device.hpp"

namespace opsmith::inference::gemm {

inline constexpr int kPanelRows = 64;
inline constexpr int kTileRows = 2 * kPanelRows;
inline constexpr int kTileColumns = 64;
inline constexpr int kMaxTileTokens = 256;
inline constexpr int kMaxScaledTokens = 128;                 // since a k-tile's sums take registers too
inline constexpr int kLineBytes = kTileColumns * 2;          // of 16-bit numbers
inline constexpr int kPanelBytes = kPanelRows * kLineBytes;  // likewise
inline constexpr int kConstantBytes = 2048 + 128;            // of a tile's epilogue
inline constexpr int kMaxSplits = 8;

inline constexpr int64_t kMaxPartialFloats = int64_t{1} << 22;

// What partial sums may take of the workspace.
inline int64_t partial_floats(int row_tiles, int64_t tokens) {
  return std::min(kMaxSplits * (tokens + kMaxTileTokens) * row_tiles * kTileRows, kMaxPartialFloats);
}

struct Shape {
  int tokens = 0;
  int row_tiles = 0;
  int k_tiles = 0;
  int weight_bits = 16;
  int input_parts = 1;  // 2 if each input is a leading part and a remainder
  // Whether the weights become float16 numbers and a scale for each row and k-tile, which multiplies that k-tile's
  // sums. Otherwise both operands have the model's type.
  bool is_scaled = false;
  int groups = 1;     // the most experts that have tokens
  int max_group = 0;  // the most tokens of one; 0 unless the GEMM is grouped

  OPSMITH_INLINE bool is_grouped() const { return max_group > 0; }
  OPSMITH_INLINE bool coded() const { return weight_bits < 16; }
  OPSMITH_INLINE int weight_panel_bytes() const { return kPanelBytes / 16 * weight_bits; }
  OPSMITH_INLINE int stage_bytes(int tile_tokens) const {
    return 2 * weight_panel_bytes() + input_parts * tile_tokens * kLineBytes;
  }
  // Staged sums have the model's type.
  OPSMITH_INLINE int staged_bytes(int tile_tokens) const { return tile_tokens * kTileRows * 2 * input_parts; }
  // If grouped, these are upper bounds.
  int token_tiles(int tile_tokens) const { return (tokens + groups * (tile_tokens - 1)) / tile_tokens; }
  int64_t tiles(int tile_tokens) const { return int64_t{row_tiles} * token_tiles(tile_tokens); }
  // What one tile should hold, so that few experts need a second, which reads their weights again.
  int large_group() const { return std::min(max_group, 2 * ceil_div(tokens, groups) + 8); }
};

struct Tiling {
  int tile_tokens;
  int splits;
  int split_k_tiles;  // of each but the last
  int stages;
  int band_tiles;  // see TileIndex

  bool has_empty_split(const Shape& shape) const { return (splits - 1) * split_k_tiles >= shape.k_tiles; }
};

// The k-tiles of one split.
struct KRange {
  int first;
  int count;

  OPSMITH_INLINE KRange(const Shape& shape, const Tiling& tiling, int split)
      : first(split * tiling.split_k_tiles), count(std::min(shape.k_tiles - first, tiling.split_k_tiles)) {}
};

// The tiles in the order in which they run. A band of tokens goes through all the weights before the next starts, so
// that the blocks which run together find one another's operands in the L2 cache.
struct alignas(16) TileIndex {
  int row_tile = 0;
  int first_token = 0;
  int tokens = 0;
  int expert = 0;

  TileIndex() = default;

  OPSMITH_INLINE TileIndex(unsigned tile, unsigned row_tiles, int all_tokens, const Tiling& tiling)
      : row_tile(static_cast<int>(tile)), tokens(all_tokens) {
    if (all_tokens <= tiling.tile_tokens) return;
    const unsigned band = tiling.band_tiles;
    const unsigned first = tile / (band * row_tiles) * band;
    const unsigned within = tile - first * row_tiles;
    const unsigned width = std::min(ceil_div<unsigned>(all_tokens, tiling.tile_tokens) - first, band);
    row_tile = static_cast<int>(within / width);
    first_token = static_cast<int>(first + within % width) * tiling.tile_tokens;
    tokens = std::min(all_tokens - first_token, tiling.tile_tokens);
  }
};

// Tile number `tile` of an expert that has `tokens` from `first` on. The tokens are shared out evenly, in multiples of
// `step`, so that blocks which read the same weights keep pace.
OPSMITH_INLINE TileIndex tile_of_group(int tile, int row_tiles, int first, int tokens, Tiling tiling, int step) {
  const int token_tiles = ceil_div(tokens, tiling.tile_tokens);
  const int bands = std::max(1, (token_tiles + tiling.band_tiles / 2) / tiling.band_tiles);
  tiling.band_tiles = ceil_div(token_tiles, bands);
  TileIndex index(static_cast<unsigned>(tile), static_cast<unsigned>(row_tiles), tokens, tiling);
  const int steps = ceil_div(tokens, step);
  const auto start = [&](int number) {
    return std::min((number * (steps / token_tiles) + std::min(number, steps % token_tiles)) * step, tokens);
  };
  const int number = index.first_token / tiling.tile_tokens;
  index.first_token = first + start(number);
  index.tokens = start(number + 1) - start(number);
  return index;
}

// A band is wide enough for a wave of blocks to cover a square, and wider if its inputs can stay in the L2 cache.
inline int band_tiles_of(const Shape& shape, const GpuLimits& gpu, int tile_tokens) {
  const int64_t input_bytes = int64_t{shape.k_tiles} * shape.input_parts * tile_tokens * kLineBytes;
  const auto square = static_cast<int>(std::sqrt(gpu.multiprocessors * kTileRows / tile_tokens));
  const int widest = std::max({1, square, static_cast<int>(gpu.l2_bytes / 3 / input_bytes)});
  const int token_tiles = shape.token_tiles(tile_tokens);
  return shape.is_grouped() ? widest : ceil_div(token_tiles, ceil_div(token_tiles, widest));
}

// The portable kernel, of which a multiprocessor runs one block.
namespace portable {

inline constexpr int kTokenStep = 64;
inline constexpr int kMaxStages = 4;
inline constexpr int kScaleBytes = kTileRows * 2 * 4;  // a word for each 32 columns of a row

// Tiles have 64, 128 or this many tokens. Without cp.async, the next k-tile needs registers too.
OPSMITH_INLINE constexpr int widest_tile(bool has_async_copy, bool coded) {
  return has_async_copy ? kMaxTileTokens : coded ? 128 : 192;
}

OPSMITH_INLINE int stage_bytes(const Shape& shape, int tile_tokens) {
  return shape.stage_bytes(tile_tokens) + (shape.coded() ? kScaleBytes : 0);
}

// In the end the sums are staged over the ring.
inline int shared_bytes(const Shape& shape, const Tiling& tiling) {
  return kConstantBytes +
         std::max(tiling.stages * stage_bytes(shape, tiling.tile_tokens), shape.staged_bytes(tiling.tile_tokens));
}

inline Tiling tiling_of(const Shape& shape, const GpuLimits& gpu, int tile_tokens, int splits) {
  const int stages = (gpu.block_shared_bytes - kConstantBytes) / stage_bytes(shape, tile_tokens);
  return {tile_tokens, splits, ceil_div(shape.k_tiles, splits), std::min(stages, gpu.has_async_copy() ? kMaxStages : 1),
          band_tiles_of(shape, gpu, tile_tokens)};
}

inline bool fits(const Shape& shape, const GpuLimits& gpu, const Tiling& tiling) {
  const int64_t partial_bytes =
      shape.tiles(tiling.tile_tokens) * tiling.splits * shape.staged_bytes(tiling.tile_tokens);
  return tiling.stages >= (gpu.has_async_copy() ? 2 : 1) && shared_bytes(shape, tiling) <= gpu.block_shared_bytes &&
         (!shape.is_scaled || tiling.tile_tokens <= kMaxScaledTokens) && !tiling.has_empty_split(shape) &&
         (tiling.splits == 1 || partial_bytes <= 4 * kMaxPartialFloats);
}

// In units of the tensor cores' time for one token and one k-tile. The overheads suit an A100, and so are a little too
// large for the cards with slower tensor cores.
inline int64_t estimated_time(const Shape& shape, const GpuLimits& gpu, const Tiling& tiling) {
  constexpr int kKTileOverhead = 40;
  constexpr int kTileOverhead = 250;
  constexpr int kLaunch = 400;
  const int products = shape.weight_bits == 32 ? 3 : shape.input_parts;
  const int64_t waves = ceil_div<int64_t>(shape.tiles(tiling.tile_tokens) * tiling.splits, gpu.multiprocessors);
  const int64_t main_loop = int64_t{tiling.split_k_tiles} * (products * tiling.tile_tokens + kKTileOverhead);
  const int64_t epilogue = (tiling.splits > 1 ? 4 : 2) * int64_t{tiling.tile_tokens};
  return waves * (main_loop + epilogue + kTileOverhead) + (tiling.splits > 1 ? kLaunch : 0);
}

inline Tiling tile(const Shape& shape, const GpuLimits& gpu) {
  Tiling best = tiling_of(shape, gpu, kTokenStep, 1);
  for (const int tokens : {kTokenStep, 2 * kTokenStep, widest_tile(gpu.has_async_copy(), shape.coded())}) {
    // A tile costs only the width that its tokens need, but a wide one leaves fewer stages.
    if (shape.is_grouped()) {
      const Tiling tiling = tiling_of(shape, gpu, tokens, 1);
      if (best.tile_tokens < shape.large_group() && fits(shape, gpu, tiling)) best = tiling;
      continue;
    }
    for (int splits = 1; splits <= kMaxSplits; ++splits) {
      const Tiling tiling = tiling_of(shape, gpu, tokens, splits);
      if (fits(shape, gpu, tiling) && estimated_time(shape, gpu, tiling) < estimated_time(shape, gpu, best))
        best = tiling;
    }
  }
  return best;
}

}  // namespace portable
}  // namespace opsmith::inference::gemm
