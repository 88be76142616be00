#include <gtest/gtest.h>

#include <vector>

#include "cuda/resident/tiling.hpp"
#include "gpus.hpp"

namespace opsmith::inference::resident {
namespace {

struct Sizes {
  int width;
  int heads_width;
  int qkv_width;
  int inner;
  bool gated;
};

constexpr Sizes kSmolLm2{576, 576, 960, 1536, true};
constexpr Sizes kXtts{1024, 1024, 3072, 4096, false};
constexpr Sizes kChatterbox{1024, 1024, 3072, 4096, true};
constexpr Sizes kLlama8B{4096, 4096, 6144, 14336, true};
constexpr Sizes kLlama70B{8192, 8192, 10240, 28672, true};

Linear floats(Type type, bool column_major = false) {
  Linear linear;
  linear.weight.type = type;
  linear.column_major = column_major;
  return linear;
}

Linear codes(Coding coding, uint8_t group_shift) {
  Linear linear;
  linear.coding = coding;
  linear.group_shift = group_shift;
  return linear;
}

std::vector<Linear> storages() {
  return {floats(Type::kFloat16),  floats(Type::kFloat32),  floats(Type::kFloat16, true), floats(Type::kFloat32, true),
          codes(Coding::kInt4, 6), codes(Coding::kInt4, 5), codes(Coding::kInt8, 7),      codes(Coding::kFp6, 7)};
}

LayerWork work_of(const Sizes& sizes, Linear storage, int tokens) {
  const auto product = [&](int rows, int columns, bool gated = false) {
    storage.rows = rows;
    storage.columns = columns;
    Matrices matrices = Matrices::only(storage);
    if (!gated) return matrices;
    matrices.parts[matrices.count++] = storage;
    matrices.gated = true;
    return matrices;
  };
  // Four heads of 128 at a time take the most room for attention.
  return {{product(sizes.qkv_width, sizes.width), product(sizes.width, sizes.heads_width),
           product(sizes.inner, sizes.width, sizes.gated), product(sizes.width, sizes.inner)},
          tokens,
          16 * tokens,
          20 << 10};
}

void expect_sound(const Tiling& tiling, const LayerWork& work, const GpuLimits& gpu) {
  EXPECT_LE(tiling.shared_bytes(), gpu.block_shared_bytes);
  EXPECT_GE(tiling.ring - tiling.room, work.attention_bytes);
  EXPECT_GE(tiling.stages, 2);
  EXPECT_TRUE(gpu.has_async_copy() ? tiling.producers <= tiling.stages : tiling.stages <= tiling.producers);
  EXPECT_LT(tiling.producers, kOtherWarps);
  EXPECT_EQ(tiling.phases[kOutput].block_outputs, tiling.phases[kDown].block_outputs);
  for (int index = 0; index < kPhases; ++index) {
    const PhaseTiling& phase = tiling.phases[index];
    const Matrices& matrices = work.products[index];
    EXPECT_GE(phase.block_outputs * gpu.multiprocessors, matrices.outputs());
    EXPECT_EQ(phase.block_outputs % tiling.band_rows, 0);
    EXPECT_EQ(phase.pass_bands % (matrices.gated ? 2 : 1), 0);
    EXPECT_LE(phase.pass_bands * tiling.band_rows / kStageRows * work.tokens * kSumsBytes, tiling.room - tiling.sums);
    EXPECT_EQ(phase.pieces, ceil_div<int64_t>(matrices.columns(), tiling.piece_columns));
    const int64_t chunk = std::min<int64_t>(matrices.columns(), int64_t{phase.chunk_pieces} * tiling.piece_columns);
    EXPECT_GT(chunk, 0);
    EXPECT_LE(ceil_div<int64_t>(chunk, kSliceColumns) * work.tokens * kSliceBytes, tiling.ring - tiling.room);
  }
}

TEST(ResidentTiling, FitsEachGpuAndAlwaysTakesOneToken) {
  for (const GpuLimits& gpu : kGpus) {
    for (const Sizes& sizes : {kSmolLm2, kXtts, kLlama8B, kLlama70B}) {
      for (const Linear& storage : storages()) {
        for (const int tokens : {1, 2, 3, 8}) {
          const LayerWork work = work_of(sizes, storage, tokens);
          const std::optional<Tiling> tiling = plan_tiling(work, gpu);
          ASSERT_TRUE(tiling || tokens > 1) << gpu.multiprocessors << " multiprocessors, width " << sizes.width;
          if (tiling) expect_sound(*tiling, work, gpu);
        }
      }
    }
  }
}

TEST(ResidentTiling, EachGpuTakesTheBatchesOfGuidanceAndBeams) {
  for (const GpuLimits& gpu : kGpus) {
    for (const Type type : {Type::kFloat32, Type::kBfloat16}) {
      for (const int tokens : {2, 3, 4}) {
        const LayerWork work = work_of(kChatterbox, floats(type), tokens);
        EXPECT_TRUE(plan_tiling(work, gpu) && beats_separate_kernels(work)) << gpu.multiprocessors;
      }
    }
  }
}

TEST(ResidentTiling, LeavesManyWideInputsToSeparateKernels) {
  EXPECT_TRUE(beats_separate_kernels(work_of(kLlama70B, floats(Type::kFloat16), 1)));
  EXPECT_TRUE(beats_separate_kernels(work_of(kLlama8B, floats(Type::kFloat16), 2)));
  EXPECT_FALSE(beats_separate_kernels(work_of(kLlama8B, floats(Type::kFloat16), 3)));
}

TEST(ResidentTiling, Int4TakesWidePiecesOnlyWhereAScaleServes64Columns) {
  const auto format_for = [](const Sizes& sizes, uint8_t group_shift) {
    return plan_tiling(work_of(sizes, codes(Coding::kInt4, group_shift), 1), kH100).value_or(Tiling{}).format;
  };
  EXPECT_EQ(format_for(kLlama8B, 6), Format::kWideInt4);
  EXPECT_EQ(format_for(kLlama8B, 5), Format::kInt4);
  EXPECT_EQ(format_for({4096, 4096, 6144, 14368, true}, 6), Format::kInt4);
}

TEST(ResidentTiling, LargerLayersHaveMoreStagesInFlight) {
  const auto producers_for = [](const Sizes& sizes, int tokens = 1) {
    return plan_tiling(work_of(sizes, floats(Type::kFloat16), tokens), kH100).value_or(Tiling{}).producers;
  };
  EXPECT_EQ(producers_for(kXtts), 1);
  EXPECT_EQ(producers_for(kChatterbox), 2);
  EXPECT_EQ(producers_for(kChatterbox, 4), 1);
  EXPECT_EQ(producers_for(kLlama8B), 3);
}

TEST(ResidentTiling, BlocksThatAttendGetNoRowsOfASmallQkv) {
  const LayerWork work = work_of(kXtts, floats(Type::kFloat16), 1);
  const int rows = plan_tiling(work, kH100).value_or(Tiling{}).phases[kQkv].block_outputs;
  EXPECT_GE(rows * (kH100.multiprocessors - work.attention_tasks), kXtts.qkv_width);
}

}  // namespace
}  // namespace opsmith::inference::resident
