#include "os/text.hpp"
#include "resolve/toolchain.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

std::string spelled(const std::vector<Architecture>& code) { return join(names_of(code), " "); }
bool runs(const char* code, int gpu) { return runs_on(parse_architectures(code).at(0), gpu); }

GpuTarget machine(int capability, int driver_version) {
  return {.gpus = {{"card", capability}}, .driver_version = driver_version};
}

Compiler gcc() { return {.origin = "g++", .command = {"/usr/bin/g++"}}; }

Toolkit toolkit(int version, const std::vector<int>& capabilities) {
  const std::string root = "/cuda-" + cuda_version_name(version);
  return {.origin = root,
          .nvcc = root + "/bin/nvcc",
          .version = version,
          .capabilities = capabilities,
          .static_runtime = root + "/lib/libcudart_static.a"};
}

TEST(Architecture, ReadsListsAsPeopleTypeThem) {
  EXPECT_EQ(spelled(parse_architectures("9.0;7.5")), "sm_75 sm_90");
  EXPECT_EQ(spelled(parse_architectures("9.0a")), "sm_90a");
  EXPECT_EQ(spelled(parse_architectures("7.5+PTX")), "sm_75 compute_75");
  EXPECT_EQ(spelled(parse_architectures("compute_75")), "compute_75");
  EXPECT_EQ(spelled(parse_architectures("'86, sm_86 12.0 10.0f;'")), "sm_86 sm_100f sm_120");
}

TEST(Architecture, NamesTheItemThatItCannotRead) {
  for (const std::string item : {"9", "12", "9.", "9.10", "sm_", "9.0b", "-90", "9.0+SASS", "$(id)"}) {
    EXPECT_TRUE(fails_saying('"' + item + '"', [&] { parse_architectures("7.5;" + item); }));
  }
}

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
  EXPECT_EQ(fit_of(parse_architectures("9.0a"), 12080, machine(90, 12020)), Fit::kDirect);
  EXPECT_EQ(fit_of(parse_architectures("9.0"), 13000, machine(90, 12080)), Fit::kNone);
  EXPECT_EQ(fit_of(parse_architectures("compute_75"), 13000, machine(90, 13000)), Fit::kThroughPtx);
  EXPECT_EQ(fit_of(parse_architectures("compute_75"), 12080, machine(90, 12020)), Fit::kNone);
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
  EXPECT_EQ(describe(target_architectures(parse_architectures("6.0;8.0"), 75)), "sm_80");
  EXPECT_TRUE(fails_saying("needs sm_75", [] { target_architectures(parse_architectures("6.0"), 75); }));
}

TEST(Toolchain, PassesOverBrokenCompilersAndSaysWhy) {
  const Compiler broken{.origin = "CXX=nope", .problem = "no such program"};
  const Toolchain toolchain = resolve_cpu({broken, gcc()});
  EXPECT_EQ(toolchain.compiler.origin, "g++");
  EXPECT_EQ(join(toolchain.turned_down, "\n"), "CXX=nope  no such program");
  EXPECT_TRUE(fails_saying("CXX=nope  no such program\n  fix: ", [&] { resolve_cpu({broken}); }));
}

TEST(Toolchain, TakesTheFirstToolkitThatSuitsTheDriver) {
  const Toolchain toolchain =
      resolve_cuda({gcc()}, {toolkit(11080, {90}), toolkit(13000, {90}), toolkit(12040, {90})}, machine(90, 12020));
  EXPECT_EQ(toolchain.toolkit.version, 12040);
  EXPECT_EQ(join(toolchain.turned_down, "\n"),
            "/cuda-11.8  nvcc 11.8 has no C++20, which came with 12.0\n"
            "/cuda-13.0  nvcc 13.0 is too new for the driver, which runs CUDA 12.2");
}

TEST(Toolchain, ServesAGpuThatIsNewerThanTheToolkit) {
  const Toolkit old = toolkit(12010, {75, 80, 86, 87, 90});
  EXPECT_EQ(spelled(resolve_cuda({gcc()}, {old}, machine(89, 13000)).architectures), "sm_86");
  EXPECT_EQ(spelled(resolve_cuda({gcc()}, {old}, machine(120, 13000)).architectures), "compute_90");
  EXPECT_TRUE(fails_saying("nvcc 12.1 has no sm_120",
                           [&] { resolve_cuda({gcc()}, {old}, {.architectures = parse_architectures("12.0")}); }));
}

TEST(Toolchain, KeepsFromNvccAHostCompilerThatItCannotStart) {
  const Compiler wrapped{.origin = "wrapped", .command = {"/usr/bin/ccache", "g++"}};
  const Compiler odd{.origin = "odd", .command = {"/$(id)/g++"}};
  EXPECT_EQ(resolve_cuda({wrapped, odd, gcc()}, {toolkit(13000, {90})}, machine(90, 13000)).compiler.origin, "g++");
}

}  // namespace
}  // namespace opsmith
