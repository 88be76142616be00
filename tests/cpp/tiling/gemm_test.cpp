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
        for (const int bits : {4, 6, 8, 16, 32}) all.push_back({tokens, row_tiles, k_tiles, bits, 2, true});
        for (const int bits : {4, 6, 8, 16}) all.push_back({tokens, row_tiles, k_tiles, bits, 1, false});
      }
    }
  }
  return all;
}

// As an H200 reports them, and as a slice of an H100 or a process with no clusters might.
constexpr sm90::Clusters kWholeGpu{0, 132, 66, 39, 30, 22, 17, 15, 15};
constexpr sm90::Clusters kOneGpc{0, 16, 8, 5, 4, 3, 2, 2, 2};
constexpr sm90::Clusters kNoClusters{0, 132};

void expect_each_k_tile_once(const Shape& shape, const Tiling& tiling) {
  int next = 0;
  for (int split = 0; split < tiling.splits; ++split) {
    const KRange range(shape, tiling, split);
    EXPECT_TRUE(range.first == next && range.count > 0);
    next += range.count;
  }
  EXPECT_EQ(next, shape.k_tiles);
}

TEST(GemmTiling, FitsEachGpuAndTheWorkspace) {
  for (const GpuLimits& gpu : kGpus) {
    for (Shape shape : shapes()) {
      shape.is_scaled = shape.is_scaled || (gpu.architecture < 80 && shape.row_tiles % 2 == 0);
      const Tiling tiling = portable::tile(shape, gpu);
      ASSERT_GE(tiling.stages, gpu.has_async_copy() ? 2 : 1);
      ASSERT_LE(portable::shared_bytes(shape, tiling), gpu.block_shared_bytes);
      ASSERT_LE(tiling.tile_tokens, shape.is_scaled ? kMaxScaledTokens : kMaxTileTokens);
      const int64_t bytes = shape.tiles(tiling.tile_tokens) * tiling.splits * shape.staged_bytes(tiling.tile_tokens);
      ASSERT_TRUE(tiling.splits == 1 || bytes <= 4 * kMaxPartialFloats);
      expect_each_k_tile_once(shape, tiling);
    }
  }
}

TEST(GemmTiling, HoppersClustersRunAtOnce) {
  for (const auto& [gpu, clusters] : {std::pair{kH100, kWholeGpu}, {kH100Slice, kOneGpc}, {kH100, kNoClusters}}) {
    for (const Shape& shape : shapes()) {
      const sm90::Tiling tiling = sm90::tile(shape, gpu, clusters);
      const int resident = clusters.at(static_cast<size_t>(tiling.cluster()));
      const bool is_persistent = tiling.clusters < tiling.units;
      ASSERT_GT(resident, 0);
      ASSERT_GE(tiling.stages, 2);
      ASSERT_LE(tiling.clusters, 65535);
      ASSERT_LE(tiling.stages * shape.stage_bytes(tiling.tile_tokens) +
                    (is_persistent ? shape.staged_bytes(tiling.tile_tokens) : 0),
                sm90::kRingBytes);
      ASSERT_TRUE(tiling.splits == 1 || (!is_persistent && tiling.clusters <= resident));
      expect_each_k_tile_once(shape, tiling);
    }
  }
}

TEST(GemmTiling, SplitsOnlyWhatLeavesMultiprocessorsIdle) {
  const Shape few_tiles{64, 16, 128, 16, 1, false};
  const Shape many_tiles{8192, 128, 32, 16, 1, false};
  EXPECT_GE(portable::tile(few_tiles, kA100).splits, 4);
  EXPECT_LT(portable::tile(few_tiles, kRtx3060).splits, portable::tile(few_tiles, kRtx5090).splits);
  EXPECT_GE(sm90::tile(few_tiles, kH100, kWholeGpu).splits, 4);
  EXPECT_EQ(portable::tile(many_tiles, kA100).splits, 1);
  EXPECT_EQ(sm90::tile(many_tiles, kH100, kWholeGpu).splits, 1);
}

TEST(GemmTiling, AThirdOfTheMultiprocessorsCannotUseAllOfMemorysSpeed) {
  EXPECT_EQ(sm90::tile({64, 48, 64, 16, 1, false}, kH100, kWholeGpu).splits, 2);
}

TEST(GemmTiling, PicksAWidthThatFillsTheLastWave) {
  // 24 row tiles by 11 of 192 tokens are two waves of 132.
  EXPECT_EQ(sm90::tile({2048, 24, 32, 16, 1, false}, kH100, kWholeGpu).tile_tokens, 192);
}

TEST(GemmTiling, BandsAreNarrowerWhereTheCacheIsSmall) {
  const Shape shape{8192, 128, 64, 16, 1, false};
  EXPECT_LT(portable::tile(shape, kRtx3060).band_tiles, portable::tile(shape, kRtx4090).band_tiles);
}

TEST(GemmTiling, VisitsEveryTileOnce) {
  for (const int tokens : {1, 128, 2048, 2049, 5000}) {
    const int tiles = 7 * ceil_div(tokens, 128);
    std::set<std::pair<int, int>> seen;
    int covered = 0;
    for (int index = 0; index < tiles; ++index) {
      const TileIndex tile(static_cast<unsigned>(index), 7, tokens, {128, 1, 1, 2, 6});
      ASSERT_TRUE(tile.row_tile < 7 && tile.first_token < tokens && tile.first_token % 128 == 0);
      seen.emplace(tile.row_tile, tile.first_token);
      covered += tile.tokens;
    }
    EXPECT_EQ(std::ssize(seen), tiles);
    EXPECT_EQ(covered, 7 * tokens);
  }
}

}  // namespace
}  // namespace opsmith::inference::gemm
