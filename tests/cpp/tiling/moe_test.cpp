#include <gtest/gtest.h>

#include <random>

#include "cuda/moe/tiling.hpp"
#include "gpus.hpp"

namespace opsmith::inference::moe {
namespace {

gemv::Shape shape_of(int bits, int lines, int rows, int columns, bool gated) {
  return {.lines = lines,
          .span_bytes = gemv::kScaledSpanBytes,
          .converts_inputs = lines < kGroupLines,
          .may_split = false,
          .rows = {rows, gated ? rows : 0, 0},
          .gated = gated,
          .columns = columns,
          .bits = bits,
          .group_columns = bits < 16 ? 128 : 0,
          .column_major = false};
}

void expect_fit(const gemv::Shape& shape, const gemv::Tiling& tiling, const GpuLimits& gpu) {
  ASSERT_GT(tiling.slots, 0);
  EXPECT_TRUE(gemv::fits(shape, tiling, gpu));
  EXPECT_EQ(tiling.splits, 1);
  EXPECT_GE(tiling.early_stages, 1);
  EXPECT_GE(tiling.row_blocks * tiling.block_rows, shape.all_rows());
  EXPECT_GE(tiling.split_stages * tiling.stage_columns, shape.columns);
  // The kernels take a warp's columns from the low bits of its number.
  EXPECT_EQ(tiling.column_warps, gemv::power_below(tiling.column_warps));
}

TEST(MoeTiling, BoundsTheGroupsOfAnyRoutes) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a run must repeat
  for (int trial = 0; trial < 1000; ++trial) {
    const int group_slots = 1 + trial % 16;
    const int experts = 1 + trial % 7;
    int slots = 0;
    int groups = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const auto count = static_cast<int>(random() % 2 * (random() % 40));
      slots += count;
      groups += ceil_div(count, group_slots);
    }
    ASSERT_LE(groups, max_groups(experts, slots, group_slots));
  }
  EXPECT_EQ(max_groups(128, 8, 1), 8);
  EXPECT_EQ(max_groups(4, 4 + 32, 16), 6);
}

TEST(MoeTiling, FitsEachGpu) {
  for (const GpuLimits& gpu : kGpus) {
    for (const int bits : {4, 6, 8, 16, 32}) {
      for (const int lines : {2, 4, 8, kGroupLines}) {
        for (const gemv::Shape& shape :
             {shape_of(bits, lines, 768, 2048, true), shape_of(bits, lines, 2048, 768, false),
              shape_of(bits, lines, 4096, 14336, false), shape_of(bits, lines, 8, 64, true)}) {
          for (const int groups : {1, 8, 1024}) expect_fit(shape, tile(shape, groups, gpu), gpu);
        }
      }
    }
  }
}

TEST(MoeTiling, SharesAMultiprocessorOnlyAmongBlocksOfShortRows) {
  const auto resident = [](const gemv::Shape& shape) {
    const gemv::Tiling tiling = tile(shape, 128, kH100);
    return kH100.resident_blocks(tiling.threads(), tiling.shared_bytes);
  };
  EXPECT_EQ(resident(shape_of(16, kGroupLines, 768, 2048, true)), 3);
  EXPECT_EQ(resident(shape_of(4, kGroupLines, 768, 2048, true)), 2);
  EXPECT_EQ(resident(shape_of(16, kGroupLines, 14336, 4096, true)), 1);
}

TEST(MoeTiling, KeepsEachStageOfASingleTokenWithinOneExpert) {
  for (const GpuLimits& gpu : kGpus) {
    for (const int bits : {4, 6, 8, 16, 32}) {
      for (const int inner : {128, 768, 1408, 14336}) {
        const gemv::Shape shape = shape_of(bits, 2, 2048, 8 * inner, false);
        const gemv::Tiling tiling = tile_side_by_side(shape, inner, gpu);
        ASSERT_NO_FATAL_FAILURE(expect_fit(shape, tiling, gpu)) << gpu.multiprocessors << " " << bits << " " << inner;
        EXPECT_EQ(inner % tiling.stage_columns, 0);
      }
    }
    EXPECT_EQ(tile_side_by_side(shape_of(4, 2, 2048, 8 * 192, false), 192, gpu).slots, 0);
  }
}

}  // namespace
}  // namespace opsmith::inference::moe
