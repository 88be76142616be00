#include <gtest/gtest.h>

#include "gpus.hpp"

namespace opsmith {
namespace {

TEST(GpuLimits, OlderCodeOnHopperGetsItsOwnGpusLimits) {
  for (const GpuLimits& home : {kT4, kA100, kRtx3060, kRtx4090}) {
    GpuLimits hopper = kH100;
    hopper.architecture = home.architecture;
    const GpuLimits capped = within_architecture(hopper);
    EXPECT_EQ(capped.block_shared_bytes, home.block_shared_bytes);
    EXPECT_EQ(capped.multiprocessor_shared_bytes, home.multiprocessor_shared_bytes);
    EXPECT_EQ(capped.multiprocessor_threads, home.multiprocessor_threads);
    EXPECT_EQ(capped.multiprocessors, kH100.multiprocessors);
  }
}

TEST(GpuLimits, AGpuKeepsItsOwn) {
  for (const GpuLimits& gpu : kGpus) EXPECT_EQ(within_architecture(gpu).block_shared_bytes, gpu.block_shared_bytes);
}

TEST(GpuLimits, SharedMemoryOrThreadsLimitResidentBlocks) {
  EXPECT_EQ(kT4.resident_blocks(256, 39 << 10), 1);
  EXPECT_EQ(kT4.resident_blocks(256, 0), 4);
  EXPECT_EQ(kRtx3060.resident_blocks(128, 50 << 10), 1);
  EXPECT_EQ(kRtx3060.resident_blocks(128, 49 << 10), 2);
}

}  // namespace
}  // namespace opsmith
