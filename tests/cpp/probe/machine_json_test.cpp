#include "probe/machine_json.hpp"

#include <random>

#include "support.hpp"

namespace opsmith {
namespace {

using Json = nlohmann::ordered_json;

// Every key, with no two values of an object alike.
Json full_facts() {
  return Json::parse(R"({
  "system": {"platform": {"system": "linux", "processor": "x86_64"}, "distribution": "Debian", "kernel": "6.1",
    "wsl": true, "glibc_minor": 36, "cpu": "EPYC", "instruction_sets": ["avx2"], "cores": 8,
    "memory_total": 68719476736, "memory_free": 0, "shm_total": 64, "shm_free": 63},
  "driver": {"problem": "a", "cuda_version": "12.8", "gpus": [{"name": "A10", "capability": "8.6"}]},
  "nvml": {"problem": "b", "driver_version": "570.26", "cards": [{"problem": "c", "name": "B200", "capability": "10.0",
    "vbios": "97.00", "inforom": "G525", "memory_total": 9, "memory_free": 8, "memory_used": 1, "gpu_percent": 0,
    "memory_percent": 2, "power_milliwatts": 3, "power_limit_milliwatts": 4, "sm_mhz": 5, "max_sm_mhz": 6,
    "memory_mhz": 7, "max_memory_mhz": 10}]},
  "python": {"problem": "d", "executable": "/é/python", "version": "3.12.1", "site_folders": ["/site"],
    "torch": {"problem": "e", "version": "2.1.2", "cuda": "12.1", "hip": "6.0", "cxx11_abi": false,
      "architectures": ["sm_90"]},
    "deepspeed": "0.19.6", "dropin": {"problem": "h", "on": true, "file": "/site/a.pth"}},
  "tools": {
    "compilers": [{"origin": "CXX=g++", "variable": "CXX", "problem": "f", "command": ["ccache", "g++"],
      "version": "g++ 12", "family": "gcc", "number": "12.2.0", "processor": "aarch64", "glibc_minor": 28,
      "libstdcxx": 12, "has_static_runtime": true, "system": "windows", "min_cuda": "12.4"}],
    "toolkits": [{"origin": "CUDA_HOME=/c", "variable": "CUDA_HOME", "problem": "g", "nvcc": "/c/bin/nvcc",
      "kind": "conda", "version": "13.10", "capabilities": ["7.5", "12.1"], "max_gcc": 15, "max_clang": 20,
      "min_msvc": 1920, "max_msvc": 1949, "static_runtime": "/c/a", "libraries": {"curand": "/c/b"}}]},
  "variables": {"CUDA_VISIBLE_DEVICES": ""}})");
}

TEST(MachineJson, ReadsAndWritesEveryKey) {
  const Machine machine = machine_from_json(full_facts());
  EXPECT_EQ(machine.driver.cuda_version, 12080);
  EXPECT_EQ(machine.nvml.cards.at(0).capability, 100);
  EXPECT_EQ(machine.tools.toolkits.at(0).version, 13100);
  EXPECT_EQ(machine.tools.toolkits.at(0).capabilities, (std::vector{75, 121}));
  EXPECT_EQ(machine.tools.compilers.at(0).number, (Version{12, 2, 0}));
  EXPECT_EQ(machine_to_json(machine), full_facts());
}

// Makes some facts unknown and gives others new numbers.
void vary(Json& json, std::mt19937& random) {
  for (Json& member : json) {
    if (member.is_structured()) {
      if (!member.contains("curand") && !member.contains("CUDA_VISIBLE_DEVICES")) vary(member, random);
    } else if (json.is_object() && !member.is_boolean() && member != "windows" && random() % 3 == 0) {
      member = nullptr;
    } else if (member.is_number()) {
      member = random() % 1'000'000 + 1;
    } else if (member == "8.6" || member == "12.8" || member == "7.5") {
      member = std::to_string(random() % 20 + 1) + "." + std::to_string(random() % 10);
    }
  }
}

TEST(MachineJson, AnyMixOfKnownFactsSurvivesARoundTrip) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): a failure must be repeatable.
  for (int round = 0; round < 50; ++round) {
    Json facts = full_facts();
    vary(facts, random);
    ASSERT_EQ(machine_to_json(machine_from_json(facts)), facts);
  }
}

TEST(MachineJson, MissingKeysAreUnknownAndNewOnesAreIgnored) {
  const Json facts = machine_to_json(machine_from_json(Json::parse(R"({"system": {"cores": 4, "moons": 1}})")));
  EXPECT_EQ(facts["system"]["cores"], 4);
  EXPECT_TRUE(facts["driver"]["cuda_version"].is_null());
  EXPECT_TRUE(facts["python"]["torch"].is_null());
}

TEST(MachineJson, ACompilerThatNamesNoSystemIsLinuxs) {
  const Machine machine = machine_from_json(Json::parse(R"({"tools": {"compilers": [{"family": "gcc"}]}})"));
  EXPECT_EQ(machine.tools.compilers.at(0).system, "linux");
}

TEST(MachineJson, AWrongValueIsNamedByItsKey) {
  const auto refused = [](const char* text, const char* words) {
    return fails_saying(words, [&] { machine_from_json(Json::parse(text)); });
  };
  EXPECT_TRUE(refused("[]", "machine is an array, but must be an object"));
  EXPECT_TRUE(refused(R"({"system": {"cores": -1}})", "machine.system.cores is -1"));
  EXPECT_TRUE(refused(R"({"system": {"cores": 3000000000}})", "machine.system.cores is 3000000000"));
  EXPECT_TRUE(refused(R"({"driver": {"gpus": [{}, {"capability": 8.6}]}})", "driver.gpus[1].capability is 8.6"));
  EXPECT_TRUE(refused(R"({"driver": {"cuda_version": "9999999.0"}})", "must be a CUDA version"));
}

TEST(MachineJson, BytesThatAreNotUtf8AreReplaced) {
  const Json facts = machine_to_json({.python = {.problem = "caf\xe9"}});
  EXPECT_EQ(facts["python"]["problem"], "caf\uFFFD");
}

}  // namespace
}  // namespace opsmith
