#include "explain/obstacles.hpp"

#include <gtest/gtest.h>

namespace opsmith::explain {
namespace {

Machine sound_machine() {
  Machine machine;
  machine.tools.compilers = {{.origin = "/usr/bin/g++", .family = "gcc", .number = {13, 2}}};
  machine.tools.toolkits = {{.nvcc = "/cuda/bin/nvcc", .version = 12040, .max_gcc = 13}};
  machine.python.torch = Torch{.cuda = "12.1"};
  machine.variables["TORCH_CUDA_ARCH_LIST"] = "8.0";
  return machine;
}

TEST(Obstacles, AreNoneOnASoundMachine) { EXPECT_TRUE(obstacles_on(sound_machine(), true).empty()); }

TEST(Obstacles, NameEachFault) {
  const std::pair<void (*)(Machine&), std::string> faults[] = {
      {[](Machine& machine) { machine.tools.compilers.clear(); }, "no C++ compiler"},
      {[](Machine& machine) { machine.tools.compilers[0].number.major = 14; }, "newer than gcc 13"},
      {[](Machine& machine) { machine.tools.toolkits.clear(); }, "no CUDA toolkit"},
      {[](Machine& machine) { machine.tools.toolkits[0].problem = "it lacks cicc"; }, "it lacks cicc"},
      {[](Machine& machine) { machine.python.torch->cuda = "13.0"; }, "CUDA 12, but torch was built with 13.0"},
      {[](Machine& machine) { machine.python.torch->cuda = ""; }, "has no CUDA"},
      {[](Machine& machine) { machine.variables.clear(); }, "TORCH_CUDA_ARCH_LIST"}};
  for (const auto& [spoil, words] : faults) {
    Machine machine = sound_machine();
    spoil(machine);
    const std::vector<std::string> lines = obstacles_on(machine, true);
    ASSERT_EQ(lines.size(), 1U) << words;
    EXPECT_NE(lines[0].find(words), std::string::npos) << lines[0];
  }
  EXPECT_EQ(obstacles_on(sound_machine(), false).size(), 1U);
}

}  // namespace
}  // namespace opsmith::explain
