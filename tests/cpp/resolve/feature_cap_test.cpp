#include "resolve/feature_cap.hpp"

#include <gtest/gtest.h>

#include "base/error.hpp"

namespace opsmith {
namespace {

TEST(FeatureCap, CountsOnlyWhereItHoldsAGpuBack) {
  const GpuTarget ampere{.gpus = {{.name = "RTX 3060", .capability = 86}}};
  EXPECT_EQ(feature_cap("", ampere), 0);
  EXPECT_EQ(feature_cap("sm_75", ampere), 75);
  EXPECT_EQ(feature_cap("sm_86", ampere), 0);
  EXPECT_EQ(feature_cap("sm_90", ampere), 0);
  EXPECT_EQ(feature_cap("sm_86", {.architectures = {{75}, {90}}}), 86);
}

TEST(FeatureCap, RefusesWhatNamesNoGeneration) {
  for (const char* value : {"86", "sm_70", "sm_90a", "ampere"}) EXPECT_THROW(feature_cap(value, {}), Error);
}

}  // namespace
}  // namespace opsmith
