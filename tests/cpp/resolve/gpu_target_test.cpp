#include "resolve/machines.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

bool runs(const char* code, int gpu) { return runs_on(parse_architectures(code).at(0), gpu); }

TEST(Architecture, MachineCodeStaysInItsMajorVersion) {
  EXPECT_TRUE(runs("8.0", 89));
  EXPECT_FALSE(runs("8.6", 80));
  EXPECT_FALSE(runs("8.6", 90));
  EXPECT_FALSE(runs("8.6", 87));
}

TEST(Architecture, PtxRunsOnNewerGpusUnlessItHasASuffix) {
  EXPECT_TRUE(runs("compute_75", 120));
  EXPECT_TRUE(runs("compute_90a", 90));
  EXPECT_FALSE(runs("compute_100a", 103));
  EXPECT_TRUE(runs("compute_100f", 103));
  EXPECT_FALSE(runs("compute_100f", 120));
}

TEST(Fit, DependsOnTheDriver) {
  EXPECT_EQ(fit_of(parse_architectures("9.0a"), 12080, one_gpu(90, 12020)), Fit::kDirect);
  EXPECT_EQ(fit_of(parse_architectures("9.0"), 13000, one_gpu(90, 12080)), Fit::kNone);
  EXPECT_EQ(fit_of(parse_architectures("compute_75"), 13000, one_gpu(90, 13000)), Fit::kThroughPtx);
  EXPECT_EQ(fit_of(parse_architectures("compute_75"), 12080, one_gpu(90, 12020)), Fit::kNone);
}

TEST(Fit, AListMustBeCoveredWhole) {
  const GpuTarget wanted{.architectures = parse_architectures("7.5;9.0")};
  EXPECT_EQ(fit_of(parse_architectures("7.5;8.0;9.0"), 13000, wanted), Fit::kDirect);
  EXPECT_EQ(fit_of(parse_architectures("7.5+PTX"), 13000, wanted), Fit::kNone);
}

TEST(GpuTarget, LeavesOutWhatTheOpDoesNotSupport) {
  const Driver driver{12080, {{"V100", 70}, {"T4", 75}}, ""};
  EXPECT_EQ(describe(target_gpus(driver, std::nullopt, 75)), "sm_75 (T4)");
  EXPECT_TRUE(
      fails_saying("needs sm_75 or newer, but the target is sm_70 (V100)", [&] { target_gpus(driver, 0, 75); }));
  EXPECT_TRUE(fails_saying("there is no GPU 2", [&] { target_gpus(driver, 2, 75); }));
  EXPECT_EQ(describe(listed("6.0;8.0", 75)), "sm_80");
  EXPECT_EQ(listed("6.0;8.0", 75).notes, std::vector<std::string>{"dropped sm_60: the op needs sm_75 or newer"});
  EXPECT_TRUE(fails_saying("needs sm_75", [] { listed("6.0", 75); }));
}

TEST(GpuTarget, NativeAddsThisMachinesGpus) {
  const ArchitectureList list = parse_architecture_list("native;9.0");
  EXPECT_EQ(describe(target_list(list, {12080, {{"T4", 75}}, ""}, 75)), "sm_90, sm_75 (T4)");
  EXPECT_TRUE(
      fails_saying("there is no GPU to build for: none here", [&] { target_list(list, {0, {}, "none here"}, 75); }));
}

TEST(GpuTarget, TheVariableCountsOnlyWhereThereIsNoGpu) {
  EXPECT_EQ(describe(default_target({12080, {{"T4", 75}}, ""}, "nonsense", 75)), "sm_75 (T4)");
  EXPECT_EQ(describe(default_target({}, "9.0", 75)), "sm_90");
  EXPECT_TRUE(fails_saying("TORCH_CUDA_ARCH_LIST: \"nonsense\"", [] { default_target({}, "nonsense", 75); }));
}

}  // namespace
}  // namespace opsmith
