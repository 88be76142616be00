#include "probe/driver_library.hpp"
#include "probe/fake_machine.hpp"
#include "probe/machine.hpp"

namespace opsmith {
namespace {

using namespace std::chrono_literals;

Command shell(const std::string& line) { return {"/bin/sh", "-c", line}; }

TEST(UnrulyTool, OneThatHangsWithClosedPipesOrNeverPausesIsGivenUp) {
  for (const Answer& answer : ask_all({shell("exec >&- 2>&-; sleep 9999"), shell("yes")}, 100ms)) {
    EXPECT_EQ(answer.failure, "did not answer in time");
  }
}

TEST(UnrulyTool, ItsAnswerCountsThoughItsChildHoldsThePipe) {
  const Answer answer = ask_all({shell("sleep 9999 & echo done")}, 30s)[0];
  EXPECT_EQ(answer.failure, "");
  EXPECT_EQ(answer.output, "done\n");
}

TEST(UnrulyTool, OutputIsBounded) {
  EXPECT_EQ(ask_all({shell("head -c 9000000 /dev/zero")}, 30s)[0].output.size(), kMostOutput);
}

using SickMachine = FakeMachine;

TEST_F(SickMachine, WhatHangsCostsALineEach) {
  for (const char* name : {"opsmith", "bin/python3", "bin/g++", "bin/nvcc"}) script(name, "exec /bin/sleep 9999");
  const Machine machine = probe_machine(at("opsmith"), "python3", 150ms);
  EXPECT_EQ(machine.driver.problem, "the query to the NVIDIA driver did not answer in time");
  EXPECT_EQ(machine.nvml.problem, machine.driver.problem);
  EXPECT_EQ(machine.python.problem, "it did not answer in time");
  EXPECT_EQ(machine.tools.compilers.at(0).problem, "it did not answer in time");
  EXPECT_EQ(machine.tools.toolkits.at(0).problem, "nvcc did not answer in time");
  EXPECT_GE(machine.system.cores, 1);
}

TEST(KernelModule, ItsVersionIsInSysOrProc) {
  const Tree root;
  EXPECT_EQ(kernel_module_version(root / ""), "");
  root.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.14  Thu Feb 22\n");
  EXPECT_EQ(kernel_module_version(root / ""), "550.54.14");
  root.write("sys/module/nvidia/version", "580.65.06\n");
  EXPECT_EQ(kernel_module_version(root / ""), "580.65.06");
}

}  // namespace
}  // namespace opsmith
