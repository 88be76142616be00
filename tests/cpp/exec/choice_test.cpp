// What exec chooses and sets, on made-up machines.
#include "exec/choice.hpp"

#include "exec/variables.hpp"
#include "resolve/machines.hpp"
#include "support.hpp"

namespace opsmith {
namespace {

Compiler gcc(int major, const std::string& variable = "") {
  const std::string path = "/bin/g++-" + std::to_string(major);
  return {.origin = variable.empty() ? path : variable + "=" + path,
          .variable = variable,
          .command = {path},
          .family = "gcc",
          .number = {major, 1}};
}

Toolkit cuda(int version, int max_gcc = 14) {
  const std::string nvcc = "/cuda-" + cuda_version_name(version) + "/bin/nvcc";
  return {.origin = nvcc, .nvcc = nvcc, .version = version, .capabilities = {75, 80, 86, 88, 90}, .max_gcc = max_gcc};
}

Situation machine(const std::vector<Toolkit>& toolkits, const std::vector<Compiler>& compilers, int torch_cuda = -1) {
  Situation situation;
  situation.machine.system = {.platform = {"linux", "x86_64"}, .cores = 16, .memory_free = uint64_t{13} << 30};
  situation.machine.driver = {13000, {{"card", 86}}, ""};
  situation.machine.tools = {compilers, toolkits};
  if (torch_cuda >= 0) {
    situation.torch = {
        "2.9.0", torch_cuda, {.gcc_below = {{"12.8", 14}}, .architectures = {"7.5", "8.0", "8.6", "9.0"}}};
  }
  return situation;
}

Toolchain choose(const Situation& situation) {
  return choose_toolchain(situation, [](const Toolchain&) { return ""; });
}

// Every program exists, and nvcc takes any but gcc 15.
Settings settings(const Situation& situation, const std::filesystem::path& run_folder = {}) {
  const Lookups lookups{
      [](const std::string& name) { return path_from_utf8(name.find(' ') == std::string::npos ? name : ""); },
      std::equal_to<std::filesystem::path>(),
      [](const std::filesystem::path& host) { return host == "/bin/gcc-15" ? "too new" : ""; }};
  return settings_for(situation, choose(situation), {"/view", "/view/bin/nvcc", "/view/link", true, run_folder},
                      lookups);
}

bool tells(const std::vector<std::string>& notes, const std::string& words) {
  return join(notes, "\n").find(words) != std::string::npos;
}

TEST(ExecChoice, TakesTorchsMajorAndPrefersItsMinor) {
  const std::vector toolkits = {cuda(13000), cuda(12090), cuda(12060)};
  EXPECT_EQ(choose(machine(toolkits, {gcc(12)}, 12060)).toolkit.version, 12060);
  EXPECT_EQ(choose(machine(toolkits, {gcc(12)}, 12040)).toolkit.version, 12090);
  EXPECT_EQ(choose(machine(toolkits, {gcc(12)})).toolkit.version, 13000);
}

TEST(ExecChoice, KeepsTheUsersToolkitOfAnotherMinor) {
  Toolkit named = cuda(12090);
  named.variable = "CUDA_HOME";
  EXPECT_EQ(choose(machine({named, cuda(12060)}, {gcc(12)}, 12060)).toolkit.version, 12090);
}

TEST(ExecChoice, RefusesWithAToolkitOfTorchsRelease) {
  EXPECT_TRUE(fails_saying("cuda-version=12.6", [] { choose(machine({cuda(13000)}, {gcc(12)}, 12060)); }));
  EXPECT_TRUE(fails_saying("cccl]==13.0.*", [] { choose(machine({cuda(12080)}, {gcc(12)}, 13000)); }));
  EXPECT_TRUE(fails_saying("gxx=13", [] { choose(machine({cuda(12080)}, {gcc(14)}, 12080)); }));
}

TEST(ExecChoice, ABuildThatMayNeedNoToolsTakesWhatThereIs) {
  const Trial passes = [](const Toolchain&) { return ""; };
  EXPECT_FALSE(choose_what_there_is(machine({cuda(13000)}, {gcc(12)}), passes).architectures.empty());
  const Toolchain plain = choose_what_there_is(machine({cuda(12080)}, {gcc(12)}, 13000), passes);
  EXPECT_TRUE(plain.architectures.empty());
  EXPECT_EQ(plain.compiler.number.major, 12);
  EXPECT_TRUE(tells(choose_what_there_is(machine({}, {}), passes).notes, "no C++ compiler"));
}

TEST(ExecChoice, TheCompilerSuitsNvccAndTorch) {
  const std::vector compilers = {gcc(15), gcc(14), gcc(8), gcc(10), gcc(11)};
  EXPECT_EQ(choose(machine({cuda(12080)}, compilers)).compiler.number.major, 14);
  Situation situation = machine({cuda(12080)}, compilers, 12080);
  EXPECT_EQ(choose(situation).compiler.number.major, 10);
  situation.torch.rules.standard = 20;
  EXPECT_EQ(choose(situation).compiler.number.major, 11);
}

TEST(ExecChoice, NeedsNeitherCpp20NorAStaticRuntime) {
  EXPECT_EQ(describe(choose(machine({cuda(11080, 11)}, {gcc(9)}, 11080))), "nvcc 11.8, gcc 9.1, sm_86");
}

TEST(ExecChoice, GoesWithoutCudaOnlyWhereNoneIsExpected) {
  Situation bare = machine({}, {gcc(12)}, 13000);
  EXPECT_TRUE(fails_saying("add --cpu", [&] { choose(bare); }));
  bare.machine.driver = {};
  EXPECT_TRUE(choose(bare).architectures.empty());
  EXPECT_TRUE(tells(choose(bare).notes, "CPU only"));
  bare.inherited["TORCH_CUDA_ARCH_LIST"] = "8.6";
  EXPECT_TRUE(fails_saying("no usable CUDA toolkit", [&] { choose(bare); }));

  Situation cpu_torch = machine({}, {gcc(12)}, 0);
  EXPECT_TRUE(tells(choose(cpu_torch).notes, "built without CUDA"));
  cpu_torch.architectures = "8.6";
  EXPECT_TRUE(fails_saying("no usable CUDA toolkit", [&] { choose(cpu_torch); }));
}

TEST(ExecChoice, WithNoGpuItBuildsForWhatTorchHolds) {
  Situation situation = machine({cuda(13000)}, {gcc(12)}, 13000);
  situation.machine.driver = {};
  situation.machine.python.torch = Torch{.architectures = {"sm_70", "sm_80", "sm_90", "sm_120"}};
  EXPECT_EQ(spelled(choose(situation).architectures), "sm_80 sm_90 compute_90");
  EXPECT_TRUE(tells(choose(situation).notes, "no GPU"));
}

TEST(ExecChoice, AsksTorchOnlyForWhatItKnows) {
  Situation situation = machine({cuda(13000)}, {gcc(12)}, 13000);
  situation.machine.driver.gpus[0].capability = 88;
  EXPECT_EQ(spelled(choose(situation).architectures), "sm_86");
  situation.architectures = "8.8 9.0";
  EXPECT_EQ(spelled(choose(situation).architectures), "sm_90");
  EXPECT_TRUE(tells(choose(situation).notes, "will not run on this machine's sm_88"));
  situation.architectures = "8.8";
  EXPECT_TRUE(fails_saying("cannot build for sm_88", [&] { choose(situation); }));
}

TEST(ExecVariables, KeepsWhatWorks) {
  Compiler cached = gcc(13, "CXX");
  cached.command.insert(cached.command.begin(), "ccache");
  Situation situation = machine({cuda(13000)}, {cached, gcc(12), gcc(11)}, 13000);
  situation.inherited = {{"CXX", "ccache g++-13"},
                         {"CC", "/bin/gcc-11"},
                         {"TORCH_CUDA_ARCH_LIST", "9.0+PTX 8.6"},
                         {"CUDAARCHS", "75;80-real"},
                         {"MAX_JOBS", "40"}};
  const Variables set = settings(situation).variables;
  for (const auto& [name, value] : situation.inherited) EXPECT_EQ(set.at(name), value);
  EXPECT_EQ(set.at("CUDAHOSTCXX"), "/bin/g++-11");
  EXPECT_EQ(set.at("CMAKE_BUILD_PARALLEL_LEVEL"), "40");
}

TEST(ExecVariables, NamesAndReplacesWhatCannotWork) {
  const std::vector<std::vector<std::string>> cases = {{"CC", "/bin/gcc-15", "/bin/gcc-12"},
                                                       {"CC", "ccache gcc", "/bin/gcc-12"},
                                                       {"CUDA_HOME", "/conda", "/view"},
                                                       {"TORCH_CUDA_ARCH_LIST", "8.0,sm_86", "8.0;8.6"},
                                                       {"TORCH_CUDA_ARCH_LIST", "8.6;", "8.6"},
                                                       {"TORCH_CUDA_ARCH_LIST", "6.1;8.6", "8.6"},
                                                       {"TORCH_CUDA_ARCH_LIST", "fast", "8.6"},
                                                       {"CUDAARCHS", "8.6", "86-real"},
                                                       {"MAX_JOBS", "0", "3"}};
  for (const auto& one : cases) {
    Situation situation = machine({cuda(13000)}, {gcc(12)}, 13000);
    situation.inherited[one[0]] = one[1];
    const Settings set = settings(situation);
    EXPECT_EQ(path_from_utf8(set.variables.at(one[0])), path_from_utf8(one[2]));
    EXPECT_TRUE(tells(set.notes, one[0] + "=" + one[1])) << one[1];
  }
}

TEST(ExecVariables, JobsFitTheFreeMemory) {
  Situation situation = machine({cuda(13000)}, {gcc(12)});
  EXPECT_EQ(settings(situation).variables.at("MAX_JOBS"), "6");
  situation.machine.system.cores = 2;
  EXPECT_EQ(settings(situation).variables.at("MAX_JOBS"), "2");
  situation.machine.system.memory_free = 1;
  EXPECT_EQ(settings(situation).variables.at("MAX_JOBS"), "1");
}

TEST(ExecVariables, GiveAWheelNoRunPath) {
  Situation situation = machine({cuda(13000)}, {gcc(12)});
  EXPECT_EQ(settings(situation, "/lib").variables.at("LD_RUN_PATH"), "/lib");
  situation.makes_wheel = true;
  situation.inherited["LDFLAGS"] = "-s";
  const Variables set = settings(situation, "/lib").variables;
  EXPECT_FALSE(set.contains("LD_RUN_PATH"));
  EXPECT_EQ(set.at("LDFLAGS"), "-s -Xlinker -rpath-link=/lib");
}

TEST(ExecVariables, ATorchWithoutCudaIsNotAskedForIt) {
  const Variables set = settings(machine({cuda(13000)}, {gcc(12)}, 0)).variables;
  EXPECT_FALSE(set.contains("TORCH_CUDA_ARCH_LIST"));
  EXPECT_EQ(set.at("CUDAARCHS"), "86-real");
}

}  // namespace
}  // namespace opsmith
