#include <gtest/gtest.h>

#include "cuda/attention/plan.hpp"
#include "gpus.hpp"

namespace opsmith::inference {
namespace {

TEST(DecodeAttentionPlan, FitsEachGpuAndTheWorkspace) {
  for (const GpuLimits& gpu : kGpus) {
    for (const Heads heads : {Heads{32, 8, 128}, Heads{32, 8, 64}, Heads{16, 16, 64}, Heads{71, 1, 72}}) {
      for (const int tokens : {1, 3, 8, 64, 128, 256, 4096}) {
        for (const int visible : {1, 144, 700, 32768}) {
          const DecodePlan plan = plan_mma_decode(Type::kFloat16, heads, tokens, visible, gpu);
          ASSERT_LE(mma_decode_bytes(plan, heads), gpu.block_shared_bytes);
          ASSERT_GE(plan.splits, 1);
          ASSERT_TRUE(plan.splits == 1 || tokens * plan.teams(heads) * plan.splits <= kMaxSplitBlocks);
        }
      }
    }
  }
}

TEST(DecodeAttentionPlan, ALongSequenceFillsTheGpu) {
  const Heads heads{32, 8, 128};
  for (const GpuLimits& gpu : kGpus) {
    const DecodePlan plan = plan_mma_decode(Type::kFloat16, heads, 1, 32768, gpu);
    EXPECT_GT((plan.splits + 1) * plan.teams(heads), gpu.multiprocessors);
  }
}

TEST(DecodeAttentionPlan, LargerBatchesGetSmallerBlocks) {
  const auto threads = [](int tokens) {
    return plan_mma_decode(Type::kFloat16, {32, 8, 64}, tokens, 144, kH100).threads;
  };
  EXPECT_EQ(threads(32), 128);
  EXPECT_EQ(threads(64), 64);
  EXPECT_EQ(threads(128), 32);
  EXPECT_EQ(plan_mma_decode(Type::kFloat16, {16, 8, 128}, 128, 144, kH100).threads, 64);
}

}  // namespace
}  // namespace opsmith::inference
