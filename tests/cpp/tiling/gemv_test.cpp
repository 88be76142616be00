#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "cuda/gemv/tiling.hpp"
#include "gpus.hpp"

namespace opsmith::inference::gemv {
namespace {

struct Format {
  int bits;
  int group_columns;
  bool column_major;
};

constexpr Format kBfloat16{16, 0, false};
constexpr Format kInt4{4, 64, false};
constexpr Format kFormats[] = {kBfloat16,      {16, 0, true},   {32, 0, false},  {32, 0, true},  kInt4,
                               {4, 32, false}, {4, 128, false}, {6, 128, false}, {8, 32, false}, {8, 128, false}};

// Up to four tokens, blocks make their own two parts of each input.
Shape shape_of(const Format& format, int tokens, int rows, int columns, bool gated = false) {
  const bool converts = tokens <= 4;
  return {.lines = converts ? 2 * tokens : tokens,
          .span_bytes = kScaledSpanBytes,
          .converts_inputs = converts,
          .may_split = !converts && !gated,
          .rows = {rows, gated ? rows : 0, 0},
          .gated = gated,
          .columns = columns,
          .bits = format.bits,
          .group_columns = format.group_columns,
          .column_major = format.column_major};
}

std::vector<Shape> shapes() {
  std::vector<Shape> all;
  for (const Format& format : kFormats) {
    for (const int tokens : {1, 4, 5, 16, 17, max_lines(format.bits == 32)}) {
      for (const auto& [rows, columns] :
           {std::pair{8, 64}, {896, 4864}, {3000, 576}, {4096, 14336}, {14336, 4096}, {8192, 28672}, {262144, 1152}}) {
        for (const bool gated : {false, true}) all.push_back(shape_of(format, tokens, rows, columns, gated));
      }
    }
  }
  return all;
}

int blocks_of(const Tiling& tiling) { return tiling.row_blocks * tiling.splits; }

TEST(GemvTiling, FitsEachGpuAndCoversTheMatrix) {
  for (const GpuLimits& gpu : kGpus) {
    for (const Shape& shape : shapes()) {
      const Tiling tiling = tile(shape, gpu);
      ASSERT_GE(tiling.slots, std::min(2, std::max(tiling.split_stages, 1)));
      ASSERT_LE(tiling.shared_bytes, gpu.block_shared_bytes);
      ASSERT_LE(tiling.threads(),
                std::min(32 * max_warps(tiling.line_tiles, gpu.architecture), gpu.multiprocessor_threads));
      ASSERT_GE(tiling.line_tiles * kTileLines, shape.lines);
      ASSERT_GE(tiling.row_warps * warp_tiles(tiling.line_tiles) * kTileRows, tiling.block_rows);
      ASSERT_GE(tiling.row_blocks * tiling.block_rows, shape.all_rows());
      const int split_columns = tiling.split_stages * tiling.stage_columns;
      ASSERT_GE(tiling.splits * split_columns, shape.columns);
      ASSERT_LT((tiling.splits - 1) * split_columns, shape.columns);
      ASSERT_TRUE(tiling.splits == 1 || (shape.may_split && tiling.splits * shape.all_rows() <= kMaxSplitRows));
      ASSERT_TRUE(tiling.weight_pitch % 16 == 0 && tiling.input_pitch % 16 == 0);
    }
  }
}

TEST(GemvTiling, KeepsEachGpuBusyWithLlamasMatrices) {
  for (const GpuLimits& gpu : kGpus) {
    for (const Format& format : {kBfloat16, kInt4}) {
      for (const int tokens : {1, 8, 32}) {
        for (const Shape& shape :
             {shape_of(format, tokens, 6144, 4096), shape_of(format, tokens, 2048, 8192),
              shape_of(format, tokens, 14336, 4096, true), shape_of(format, tokens, 128256, 2048)}) {
          const int blocks = blocks_of(tile(shape, gpu));
          const int places = round_up(blocks, gpu.multiprocessors);
          EXPECT_GE(4 * blocks, 3 * places)
              << gpu.multiprocessors << " multiprocessors, " << shape.all_rows() << " rows";
        }
      }
    }
  }
}

TEST(GemvTiling, SplitsWhereBlocksWouldReadMoreInputsThanWeights) {
  const Shape down = shape_of(kInt4, 16, 4096, 14336);
  for (const GpuLimits& gpu : {kA100, kRtx4090, kH100, kRtx5090}) EXPECT_GT(tile(down, gpu).splits, 1);
  EXPECT_EQ(tile(shape_of(kBfloat16, 8, 4096, 4096), kRtx3060).splits, 1);
}

TEST(GemvTiling, LeavesNoRoomForASecondBlockWhereKernelsOverlap) {
  for (const GpuLimits& gpu : {kH100, kRtx5090}) {
    const Tiling tiling = tile(shape_of(kBfloat16, 1, 896, 896), gpu);
    EXPECT_EQ(gpu.resident_blocks(tiling.threads(), tiling.shared_bytes), 1);
  }
}

}  // namespace
}  // namespace opsmith::inference::gemv
