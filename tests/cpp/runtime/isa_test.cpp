#include "runtime/isa.hpp"

#include <gtest/gtest.h>

#include "error_message.hpp"
#include "opsmith/abi.h"

namespace opsmith::runtime {
namespace {

#if defined(__x86_64__) && defined(__GNUC__)
TEST(Isa, AgreesWithTheCompilersRuntime) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  EXPECT_EQ(detect_isa() != OPSMITH_ISA_BASELINE, avx2);
  EXPECT_EQ(detect_isa() == OPSMITH_ISA_AVX512, avx512);
}
#endif

TEST(Isa, ACapLowersAndNeverRaises) {
  EXPECT_EQ(cap_isa(OPSMITH_ISA_AVX512, ""), OPSMITH_ISA_AVX512);
  EXPECT_EQ(cap_isa(OPSMITH_ISA_AVX512, "avx2"), OPSMITH_ISA_AVX2);
  EXPECT_EQ(cap_isa(OPSMITH_ISA_AVX512, "baseline"), OPSMITH_ISA_BASELINE);
  EXPECT_EQ(cap_isa(OPSMITH_ISA_AVX2, "avx512"), OPSMITH_ISA_AVX2);
  EXPECT_EQ(cap_isa(OPSMITH_ISA_BASELINE, "avx2"), OPSMITH_ISA_BASELINE);
}

TEST(Isa, OnlyBaselineCapsNeon) {
  EXPECT_EQ(cap_isa(OPSMITH_ISA_NEON, "avx2"), OPSMITH_ISA_NEON);
  EXPECT_EQ(cap_isa(OPSMITH_ISA_NEON, "baseline"), OPSMITH_ISA_BASELINE);
}

TEST(Isa, AnUnknownCapIsNamed) {
  EXPECT_TRUE(fails_saying("OPSMITH_CPU is 'sse'", [] { cap_isa(OPSMITH_ISA_AVX2, "sse"); }));
}

}  // namespace
}  // namespace opsmith::runtime
