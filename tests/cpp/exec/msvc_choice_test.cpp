// What is chosen and set on made-up Windows machines.
#include "exec/choice.hpp"
#include "exec/command_line.hpp"
#include "exec/variables.hpp"
#include "resolve/machines.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

Platform x64_windows() { return {"windows", "x86_64"}; }

Compiler msvc(int minor, int min_cuda = 0) {
  const std::string folder = "C:/V S/14." + std::to_string(minor);
  return {.origin = folder + "/cl.exe",
          .command = {folder + "/cl.exe"},
          .family = "msvc",
          .number = {19, minor},
          .system = "windows",
          .variables = {{"PATH", folder + ";C:/Windows"}, {"LIB", folder + "/lib"}},
          .min_cuda = min_cuda};
}

Compiler mingw() {
  return {.origin = "g++.exe", .command = {"g++.exe"}, .family = "gcc", .number = {13}, .system = "windows"};
}

Toolkit cuda(int version, int min_msvc, int max_msvc) {
  return {.origin = "nvcc.exe",
          .nvcc = "C:/CUDA/bin/nvcc.exe",
          .version = version,
          .capabilities = {86},
          .static_runtime = "cudart_static.lib",
          .min_msvc = min_msvc,
          .max_msvc = max_msvc};
}

std::string passes(const Toolchain&) { return ""; }

Toolchain for_op(const Tools& tools, bool with_cuda = true) {
  return resolve(tools, {.platform = x64_windows(), .cuda = with_cuda, .target = one_gpu(86, 13020)}, passes);
}

TEST(MsvcChoice, TakesTheNewestToolsetThatBothHeadersAccept) {
  const std::vector all = {msvc(51, 13020), msvc(50, 12040), msvc(44, 12040), msvc(39, 11060), msvc(29)};
  EXPECT_EQ(for_op({all, {cuda(12010, 1910, 1939)}}).compiler.number.minor, 39);
  EXPECT_EQ(for_op({all, {cuda(12040, 1910, 1949)}}).compiler.number.minor, 44);
  EXPECT_EQ(for_op({all, {cuda(13020, 1920, 1959)}}).compiler.number.minor, 51);
  const Toolchain despite_range = for_op({all, {cuda(13010, 1920, 1959)}});
  EXPECT_EQ(despite_range.compiler.number.minor, 50);
  EXPECT_TRUE(despite_range.notes.at(0).ends_with("takes CUDA from 13.2, not nvcc 13.1 (STL1002)"));
}

TEST(MsvcChoice, MingwServesTheCpuOnly) {
  EXPECT_EQ(for_op({{msvc(28), mingw()}}, false).compiler.family, "gcc");
  EXPECT_TRUE(fails_saying("takes only MSVC's cl", [] { for_op({{mingw()}, {cuda(12080, 1910, 1949)}}); }));
}

TEST(MsvcChoice, FixesAreWordedForWindows) {
  const Compiler no_sdk{.origin = "cl.exe", .problem = "it has no Windows SDK: corecrt.h is missing"};
  EXPECT_TRUE(fails_saying("fix: winget install", [] { for_op({}, false); }));
  EXPECT_TRUE(fails_saying("\"Windows 11 SDK\"", [&] { for_op({{no_sdk}}, false); }));
  EXPECT_TRUE(fails_saying("v14.39", [] { for_op({{msvc(44)}, {cuda(12010, 1910, 1939)}}); }));
  EXPECT_TRUE(fails_saying("2022.BuildTools", [] { for_op({{msvc(50)}, {cuda(12080, 1910, 1949)}}); }));
}

Situation machine(const std::vector<Compiler>& compilers, const Variables& inherited = {}) {
  Situation situation{.torch = {"2.4.0", 12010}, .inherited = inherited};
  situation.machine.system.platform = x64_windows();
  situation.machine.driver = {13000, {{"card", 86}}, ""};
  situation.machine.tools = {compilers, {cuda(12010, 1910, 1939)}};
  return situation;
}

Settings msvc_settings(const Situation& situation) {
  const Lookups lookups{path_from_utf8, std::equal_to<std::filesystem::path>(), nullptr};
  const ToolkitHome home{"C:/CUDA", "C:/CUDA/bin/nvcc.exe", "C:/CUDA/lib"};
  return settings_for(situation, choose_toolchain(situation, passes), home, lookups);
}

TEST(MsvcExec, TheBuildGetsTheChosenToolsetsEnvironment) {
  const Variables set = msvc_settings(machine({msvc(44), msvc(39)}, {{"PATH", "C:/Windows"}})).variables;
  EXPECT_EQ(set.at("PATH"), "C:/CUDA/bin;C:/V S/14.39;C:/Windows");
  EXPECT_EQ(set.at("LIB"), "C:/CUDA/lib;C:/V S/14.39/lib");
  EXPECT_EQ(set.at("DISTUTILS_USE_SDK"), "1");
  EXPECT_EQ(set.at("CC") + " " + set.at("CXX"), "cl cl");
  for (const char* name : {"CUDAHOSTCXX", "NVCC_CCBIN", "LIBRARY_PATH"}) EXPECT_FALSE(set.contains(name)) << name;
}

TEST(MsvcExec, AValueThatNamesAnotherCompilerIsReplaced) {
  const Variables given = {
      {"CC", "sccache cl"}, {"CXX", "C:/V S/14.44/cl.exe"}, {"NVCC_CCBIN", "g++"}, {"CUDATOOLKIT_ROOT", "C:/old"}};
  const Settings set = msvc_settings(machine({msvc(39)}, given));
  EXPECT_EQ(set.variables.at("CC"), "sccache cl");
  EXPECT_EQ(set.variables.at("CXX"), "cl");
  EXPECT_EQ(set.variables.at("NVCC_CCBIN"), "C:/V S/14.39/cl.exe");
  EXPECT_NE(join(set.notes, "\n").find("replacing CUDAToolkit_ROOT=C:/old"), std::string::npos);
}

TEST(MsvcExec, AClThatNeedsNoVariablesGoesFirstOnPath) {
  Compiler ready = msvc(39);
  ready.variables.clear();
  EXPECT_EQ(msvc_settings(machine({ready}, {{"PATH", "C:/Windows"}})).variables.at("PATH"),
            "C:/CUDA/bin;C:/V S/14.39;C:/Windows");
}

TEST(MsvcExec, TorchTakesNoMingwAndMayNeedCpp20) {
  Situation situation = machine({mingw(), msvc(16), msvc(29)});
  situation.cuda = CudaWish::kNone;
  EXPECT_EQ(choose_toolchain(situation, passes).compiler.number.minor, 16);
  situation.torch.rules.standard = 20;
  EXPECT_EQ(choose_toolchain(situation, passes).compiler.number.minor, 29);
}

TEST(MsvcExec, AScriptSpellsOddNames) {
  EXPECT_EQ(as_script({{"A(X86)}", "1"}}, {"cl"}, x64_windows()), "${env:A(X86)`}} = '1'\n& 'cl'");
}

}  // namespace
}  // namespace opsmith
