#include <gtest/gtest.h>

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "cuda/gemm/tiling.hpp"
#include "cuda/sm90/gemm/cost_model.hpp"
#include "cuda/sm90/gemm/schedule.hpp"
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
      const bool is_persistent = tiling.clusters != tiling.units;
      ASSERT_GT(resident, 0);
      ASSERT_GE(tiling.stages, 2);
      ASSERT_LE(tiling.clusters, 65535);
      ASSERT_LE(tiling.stages * shape.stage_bytes(tiling.tile_tokens) +
                    (is_persistent ? shape.staged_bytes(tiling.tile_tokens) : 0),
                sm90::kRingBytes);
      ASSERT_TRUE(tiling.splits == 1 || (tiling.units <= tiling.clusters && tiling.clusters <= resident));
      expect_each_k_tile_once(shape, tiling);
    }
  }
}

// Each k-tile of a split is multiplied once. Helpers come first in the grid and help first, so that none waits.
void expect_whole_schedule(const Shape& shape, const sm90::Tiling& tiling) {
  const KRange all(shape, tiling, tiling.splits - 1);
  std::map<int, int> ends;
  for (int cluster = 0; cluster < tiling.clusters; ++cluster) {
    bool has_only_helped = true;
    for (sm90::Schedule schedule(tiling, tiling.units, cluster); !schedule.is_done(); schedule.advance()) {
      const auto [unit, k_tiles, share] = schedule.work(all);
      ASSERT_TRUE(unit >= 0 && unit < tiling.units && k_tiles.count > 0);
      ASSERT_EQ(ends.contains(unit), share == sm90::Share::kOwners);
      int& end = ends.try_emplace(unit, all.first + all.count).first->second;
      ASSERT_EQ(k_tiles.first + k_tiles.count, end);
      end = k_tiles.first;
      ASSERT_TRUE(share == sm90::Share::kHelpers ? has_only_helped : end == all.first);
      ASSERT_TRUE(share != sm90::Share::kOwners || schedule.is_last());
      has_only_helped = share == sm90::Share::kHelpers;
    }
  }
  ASSERT_EQ(std::ssize(ends), tiling.units);
  for (const auto& [unit, end] : ends) ASSERT_EQ(end, all.first);
}

TEST(GemmTiling, HoppersScheduleCoversEveryTileWithinTheWorkspace) {
  for (const auto& [gpu, clusters] : {std::pair{kH100, kWholeGpu}, {kH100Slice, kOneGpc}}) {
    for (const Shape& shape : shapes()) {
      if (shape.tokens > 512 && shape.row_tiles > 24) continue;
      const sm90::Tiling tiling = sm90::tile(shape, gpu, clusters);
      expect_whole_schedule(shape, tiling);
      ASSERT_LE(tiling.stream_k.units * tiling.cluster() * sm90::handed_bytes(shape, tiling),
                4 * partial_floats(shape.row_tiles, shape.tokens));
    }
  }
}

// The sizes are those of test_gemm.py.
TEST(GemmTiling, IdleMultiprocessorsHelpWithTheLastWave) {
  for (const int bits : {4, 8, 16}) {
    for (const Shape& shape : {Shape{500, 48, 64, bits}, Shape{250, 165, 32, bits}, Shape{250, 32, 128, bits}})
      EXPECT_GT(sm90::tile(shape, kH100, kWholeGpu).stream_k.units, 0) << shape.tokens;
  }
  const sm90::Tiling both = sm90::tile({250, 16, 128}, kH100, kWholeGpu);
  EXPECT_TRUE(both.stream_k.units > 0 && both.splits > 1);
  EXPECT_EQ(sm90::tile({512, 66, 64}, kH100, kWholeGpu).stream_k.units, 0);
}

TEST(GemmTiling, AnExpertsTilesCoverItsSlotsEvenly) {
  constexpr int kRowTiles = 3;
  constexpr int kFirst = 11;
  for (const int tokens : {1, 256, 257, 520, 2049, 7000}) {
    const int token_tiles = ceil_div(tokens, 256);
    std::map<int, int> ends;
    for (int index = 0; index < kRowTiles * token_tiles; ++index) {
      const TileIndex tile = tile_of_group(index, kRowTiles, kFirst, tokens, {256, 1, 1, 3, 8}, 32);
      int& end = ends.try_emplace(tile.row_tile, kFirst).first->second;
      ASSERT_EQ(tile.first_token, end);
      ASSERT_TRUE(tile.tokens <= 256 && std::abs(tile.tokens - tokens / token_tiles) < 64);
      end += tile.tokens;
    }
    EXPECT_EQ(ends, (std::map<int, int>{{0, kFirst + tokens}, {1, kFirst + tokens}, {2, kFirst + tokens}}));
  }
}

TEST(GemmTiling, GroupedTilingsFitAndHaveNoSplits) {
  for (Shape shape : shapes()) {
    shape.groups = std::min(shape.tokens, 60);
    shape.max_group = shape.tokens;
    for (const GpuLimits& gpu : kGpus) {
      const Tiling tiling = portable::tile(shape, gpu);
      ASSERT_TRUE(tiling.splits == 1 && portable::fits(shape, gpu, tiling));
    }
    const sm90::Tiling tiling = sm90::tile(shape, kH100, kWholeGpu);
    ASSERT_TRUE(tiling.splits == 1 && tiling.stream_k.units == 0 && tiling.stages >= 2);
    // The most tiles: all experts but one have a single slot.
    ASSERT_EQ(shape.token_tiles(64), shape.groups - 1 + ceil_div(shape.tokens - shape.groups + 1, 64));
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
  const sm90::Tiling tiling = sm90::tile({64, 48, 64, 16, 1, false}, kH100, kWholeGpu);
  EXPECT_EQ(tiling.clusters * tiling.cluster(), 96);
}

TEST(GemmTiling, PicksAWidthThatFillsTheLastWave) {
  // 24 row tiles by 11 of 192 tokens are two waves of 132. Rows this short leave stream-K nothing to share.
  EXPECT_EQ(sm90::tile({2048, 24, 3, 16, 1, false}, kH100, kWholeGpu).tile_tokens, 192);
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
