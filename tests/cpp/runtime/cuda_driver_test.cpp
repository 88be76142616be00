#include "runtime/cuda_driver.hpp"

#include <gtest/gtest.h>

#include "error_message.hpp"

namespace opsmith::runtime {
namespace {

class CurrentGpuTest : public testing::Test {
 protected:
  // -1 if there is none.
  int current_gpu() const {
    int device = -1;
    reinterpret_cast<int (*)(int*)>(fake_.symbol("cuCtxGetDevice"))(&device);
    return device;
  }

  int retained_contexts() const { return reinterpret_cast<int (*)()>(fake_.symbol("retained_contexts"))(); }
  const CudaDriver& driver() const { return driver_; }

 private:
  Library fake_{FAKE_CUDA_DRIVER};
  CudaDriver driver_{FAKE_CUDA_DRIVER};
};

TEST_F(CurrentGpuTest, SwitchesForAScope) {
  {
    const CurrentGpu outer(driver(), 1);
    {
      const CurrentGpu inner(driver(), 0);
      EXPECT_EQ(current_gpu(), 0);
    }
    EXPECT_EQ(current_gpu(), 1);
  }
  EXPECT_EQ(current_gpu(), -1);
  EXPECT_EQ(retained_contexts(), 0);
}

TEST_F(CurrentGpuTest, KeepsAContextOfTheRightGpu) {
  const CurrentGpu outer(driver(), 1);
  const CurrentGpu inner(driver(), 1);
  EXPECT_EQ(retained_contexts(), 1);
}

TEST_F(CurrentGpuTest, NamesAMissingGpu) {
  EXPECT_TRUE(fails_saying("cannot use cuda:2", [&] { const CurrentGpu gpu(driver(), 2); }));
}

TEST(CudaDriver, NamesAMissingSymbol) {
  EXPECT_TRUE(fails_saying("has no cuInit", [] { const CudaDriver driver(FUTURE_OP); }));
}

}  // namespace
}  // namespace opsmith::runtime
