#include <gtest/gtest.h>

#include <set>
#include <utility>
#include <vector>

#include "cuda/gemm/tiling.hpp"
#include "cuda/sm90/gemm/tiling.hpp"
#include "gpus.hpp"

namespace opsmith::inference::gemm {
namespace {

std::vector<Shape> shapes() {
  std::vector<Shape> all;
  for (const int tokens : {9, 64, 65, 200, 512, 8192}) {
    for (const int row_tiles : {1, 5, 16, 24, 128, 1002}) {
      for (const int k_tiles : {1, 3, 9, 32, 224}) {
        all.push_back({tokens, row_tiles, k_tiles, 16, 1, false});
        for (const int bits : {4, 6, 8, 16, 32}) all.push_back({tokens, row_tiles, k_tiles, bits, 2, true});
        for (const int bits : {4, 8, 16}) all.push_back({tokens, row_tiles, k_tiles, bits, 1, true});
      }
    }
  }
  return all;
}

TEST(GemmTiling, FitsEachGpuAndTheWorkspace) {
  for (const GpuLimits& gpu : {kT4, kRtx3060, kRtx4090, kRtx5090, kA100, kH100}) {
    for (const Shape& shape : shapes()) {
      const Tiling tiling = tile(shape, gpu);
      ASSERT_GE(tiling.stages, gpu.has_async_copy() ? 2 : 1);
      ASSERT_LE(tiling.stages * shape.stage_bytes(tiling.tile_tokens), gpu.block_shared_bytes);
      ASSERT_LE(tiling.splits, std::min(shape.k_tiles, kMaxSplits));
      const int64_t sums = tiles_of(shape, tiling.tile_tokens) * tiling.splits * tiling.tile_tokens * kTileRows;
      ASSERT_TRUE(tiling.splits == 1 || sums <= kMaxPartialSums);
    }
  }
}

TEST(GemmTiling, HoppersClustersRunAtOnce) {
  for (const GpuLimits& gpu : {kH100, kH100Slice}) {
    for (const Shape& shape : shapes()) {
      const Tiling tiling = sm90::tile(shape, gpu);
      ASSERT_GE(tiling.stages, 3);
      ASSERT_LE(tiling.stages * shape.stage_bytes(tiling.tile_tokens), sm90::kRingBytes);
      ASSERT_LE(tiling.splits, shape.k_tiles);
      ASSERT_TRUE(tiling.splits == 1 || tiles_of(shape, tiling.tile_tokens) * tiling.splits <= gpu.multiprocessors);
    }
  }
}

TEST(GemmTiling, SplitsOnlyWhatLeavesMultiprocessorsIdle) {
  const Shape few_tiles{64, 16, 128, 16, 1, false};
  const Shape many_tiles{8192, 128, 32, 16, 1, false};
  EXPECT_GE(tile(few_tiles, kA100).splits, 4);
  EXPECT_GE(sm90::tile(few_tiles, kH100).splits, 4);
  EXPECT_EQ(tile(many_tiles, kA100).splits, 1);
  EXPECT_EQ(sm90::tile(many_tiles, kH100).splits, 1);
}

TEST(GemmTiling, VisitsEveryTileOnce) {
  for (const int tokens : {1, 128, 2048, 2049, 5000}) {
    const int tiles = 7 * ceil_div(tokens, 128);
    std::set<std::pair<int, int>> seen;
    for (int index = 0; index < tiles; ++index) {
      const TileIndex tile(index, 7, tokens, 128);
      ASSERT_TRUE(tile.row_tile < 7 && tile.first_token < tokens && tile.first_token % 128 == 0);
      seen.emplace(tile.row_tile, tile.first_token);
    }
    EXPECT_EQ(std::ssize(seen), tiles);
  }
}

}  // namespace
}  // namespace opsmith::inference::gemm
