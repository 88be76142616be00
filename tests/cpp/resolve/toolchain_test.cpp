#include "resolve/machines.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

Compiler gcc(int major) {
  const std::string name = "g++-" + std::to_string(major);
  return {
      .origin = name, .command = {"/usr/bin/" + name}, .family = "gcc", .number = {major, 2}, .processor = "x86_64"};
}

Toolkit toolkit(int version, const std::vector<int>& capabilities = {90}, int max_gcc = 15) {
  const std::string root = "/cuda-" + cuda_version_name(version);
  return {.origin = root,
          .nvcc = root + "/bin/nvcc",
          .version = version,
          .capabilities = capabilities,
          .max_gcc = max_gcc,
          .static_runtime = root + "/lib/libcudart_static.a"};
}

template <class Tool>
Tool named_by(const char* variable, Tool tool) {
  tool.variable = variable;
  tool.origin = variable + ("=" + tool.origin);
  return tool;
}

Needs cpu() { return {.platform = {"linux", "x86_64"}}; }
Needs cuda(const GpuTarget& target) { return {.platform = {"linux", "x86_64"}, .cuda = true, .target = target}; }
std::string passes(const Toolchain& /*toolchain*/) { return {}; }
std::string choice(const Tools& tools, const Needs& needs) { return describe(resolve(tools, needs, passes)); }
std::string notes(const Tools& tools, const Needs& needs) { return join(resolve(tools, needs, passes).notes, "\n"); }

TEST(Toolchain, PassesOverCompilersThatCannotDoTheJobAndSaysWhy) {
  const Compiler broken{.origin = "CXX=nope", .problem = "no such program"};
  Compiler cross = gcc(13);
  cross.processor = "aarch64";
  const Tools tools{{broken, gcc(9), cross, gcc(12)}};
  EXPECT_EQ(choice(tools, cpu()), "gcc 12.2");
  EXPECT_EQ(notes(tools, cpu()),
            "not using CXX=nope  no such program\n"
            "not using g++-9  gcc 9.2 has no C++20\n"
            "not using g++-13  it makes code for aarch64, not for x86_64");
  EXPECT_TRUE(fails_saying("CXX=nope  no such program\n  fix: apt install g++", [&] { choice({{broken}}, cpu()); }));
}

TEST(Toolchain, KeepsTheCudaHostCompilerForCuda) {
  const Tools tools{{named_by("CUDAHOSTCXX", gcc(11)), gcc(14)}, {toolkit(13000)}};
  EXPECT_EQ(choice(tools, cpu()), "gcc 14.2");
  EXPECT_EQ(choice(tools, cuda(listed("9.0"))), "nvcc 13.0, gcc 11.2, sm_90");
}

TEST(Toolchain, TakesTheFirstToolkitThatSuitsTheDriver) {
  const Tools tools{{gcc(12)}, {named_by("CUDA_HOME", toolkit(11080)), toolkit(13000), toolkit(12040)}};
  EXPECT_EQ(choice(tools, cuda(one_gpu(90, 12020))), "nvcc 12.4, gcc 12.2, sm_90");
  EXPECT_EQ(notes(tools, cuda(one_gpu(90, 12020))),
            "not using CUDA_HOME=/cuda-11.8  nvcc 11.8 has no C++20, which came with 12.0\n"
            "not using /cuda-13.0  nvcc 13.0 is too new for the driver, which runs CUDA 12.2");
}

TEST(Toolchain, FindsAHostCompilerThatTheToolkitTakes) {
  const Tools tools{{gcc(14), gcc(13)}, {toolkit(12040, {90}, 13)}};
  Needs needs = cuda(listed("9.0"));
  EXPECT_EQ(choice(tools, needs), "nvcc 12.4, gcc 13.2, sm_90");
  EXPECT_EQ(notes(tools, needs), "not using /cuda-12.4 with g++-14  nvcc 12.4 takes gcc up to 13, not gcc 14.2");
  EXPECT_TRUE(
      fails_saying("fix: conda install -c conda-forge gxx=13 ", [&] { choice({{gcc(14)}, tools.toolkits}, needs); }));
  needs.any_host_compiler = true;
  EXPECT_EQ(choice(tools, needs), "nvcc 12.4, gcc 14.2, sm_90");
}

TEST(Toolchain, BelievesTheTrialOverTheVersions) {
  const auto only_13 = [](const Toolchain& tried) { return tried.toolkit.version < 13000 ? "cospi" : ""; };
  const Toolchain chosen = resolve({{gcc(12)}, {toolkit(12080), toolkit(13000)}}, cuda(listed("9.0")), only_13);
  EXPECT_EQ(describe(chosen), "nvcc 13.0, gcc 12.2, sm_90");
  EXPECT_EQ(join(chosen.notes, "\n"), "not using /cuda-12.8 with g++-12  cospi");
}

TEST(Toolchain, ServesAGpuThatIsNewerThanTheToolkitButPrefersMachineCode) {
  const Toolkit old = toolkit(12010, {75, 80, 86, 87, 90});
  const Toolkit recent = toolkit(12080, {90, 120});
  EXPECT_EQ(choice({{gcc(12)}, {old}}, cuda(one_gpu(89, 13000))), "nvcc 12.1, gcc 12.2, sm_86");
  EXPECT_EQ(choice({{gcc(12)}, {old}}, cuda(one_gpu(120, 13000))), "nvcc 12.1, gcc 12.2, compute_90");
  EXPECT_EQ(choice({{gcc(12)}, {old, recent}}, cuda(one_gpu(120, 13000))), "nvcc 12.8, gcc 12.2, sm_120");
}

TEST(Toolchain, DropsWhatTheToolkitLacksUnlessAnotherHasIt) {
  const Toolkit old = toolkit(12040, {86, 90});
  const Toolkit recent = toolkit(12080, {86, 90, 100, 120});
  const Needs needs = cuda(listed("8.6;12.0"));
  EXPECT_EQ(choice({{gcc(12)}, {old, recent}}, needs), "nvcc 12.8, gcc 12.2, sm_86 sm_120");
  EXPECT_EQ(notes({{gcc(12)}, {named_by("CUDA_HOME", old), recent}}, needs),
            "not using CUDA_HOME=/cuda-12.4  nvcc 12.4 has no sm_120");
  EXPECT_EQ(notes({{gcc(12)}, {old}}, needs), "dropped sm_120, which nvcc 12.4 does not have");
  EXPECT_TRUE(fails_saying("fix: name one that nvcc 12.4 has: sm_86, sm_90",
                           [&] { choice({{gcc(12)}, {old}}, cuda(listed("8.7"))); }));
  EXPECT_EQ(choice({{gcc(12)}, {recent}}, cuda(listed("8.6a;9.0a;10.0f"))), "nvcc 12.8, gcc 12.2, sm_90a");
  EXPECT_TRUE(fails_saying("nvcc 12.4 has no sm_120", [&] { choice({{gcc(12)}, {old}}, cuda(listed("12.0"))); }));
}

TEST(Toolchain, OneOldGpuDoesNotStopTheOthers) {
  const Needs needs = cuda({.gpus = {{"old", 61}, {"new", 90}}, .driver_version = 13000});
  const Toolchain chosen = resolve({{gcc(12)}, {toolkit(13000)}}, needs, passes);
  EXPECT_EQ(describe(settled(needs.target, chosen)), "sm_90, sm_90 (new)");
  EXPECT_EQ(join(chosen.notes, "\n"), "dropped sm_61, which nvcc 13.0 does not have");
}

TEST(Toolchain, AllMeansWhatBothTheToolkitAndTheOpHave) {
  EXPECT_EQ(choice({{gcc(12)}, {toolkit(12040, {50, 75, 90})}}, cuda(listed("all", 75))),
            "nvcc 12.4, gcc 12.2, sm_75 sm_90 compute_90");
}

TEST(Toolchain, TakesAToolkitThatHasTheOpsLibraries) {
  Toolkit bare = toolkit(13000);
  bare.kind = "conda";
  Toolkit whole = toolkit(12080);
  whole.libraries["curand"] = "/cuda-12.8/lib/libcurand.so.10";
  Needs needs = cuda(listed("9.0"));
  needs.libraries = {"m", "curand"};
  EXPECT_EQ(choice({{gcc(12)}, {bare, whole}}, needs), "nvcc 12.8, gcc 12.2, sm_90");
  EXPECT_TRUE(fails_saying("it has no libcurand\n  fix: conda install", [&] { choice({{gcc(12)}, {bare}}, needs); }));
}

TEST(Toolchain, OffersAToolkitThatTheDriverAndTheGpuCanUse) {
  const auto fix_is = [](const char* fix, const GpuTarget& target) {
    return fails_saying(fix, [&] { choice({{gcc(12)}, {}}, cuda(target)); });
  };
  EXPECT_TRUE(fix_is("cuda-toolkit[nvcc,", one_gpu(75, 13000)));
  EXPECT_TRUE(fix_is("cuda-version=12.8", one_gpu(75, 12040)));
  EXPECT_TRUE(fix_is("cuda-version=12.8", one_gpu(70, 13000)));
  EXPECT_TRUE(fix_is("use a newer GPU", one_gpu(37, 11040)));
  EXPECT_TRUE(fix_is("update the NVIDIA driver", one_gpu(75, 11040)));
}

TEST(Toolchain, KeepsFromNvccAHostCompilerThatItCannotStart) {
  const Compiler wrapped{.origin = "wrapped", .command = {"/usr/bin/ccache", "g++"}};
  const Compiler odd{.origin = "odd", .command = {"/$(id)/g++"}};
  EXPECT_EQ(choice({{wrapped, odd, gcc(12)}, {toolkit(13000)}}, cuda(listed("9.0"))), "nvcc 13.0, gcc 12.2, sm_90");
}

}  // namespace
}  // namespace opsmith
