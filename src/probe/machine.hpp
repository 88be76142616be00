// All the facts about a machine. A fact that could not be had is empty, and a `problem` says why.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "probe/driver.hpp"
#include "probe/platform.hpp"
#include "probe/tools.hpp"

namespace opsmith {

// Sizes are in bytes. Cores and memory are what the process's affinity and cgroup leave it.
struct System {
  Platform platform{};
  std::string distribution{};  // "Debian GNU/Linux 12 (bookworm)"
  std::string kernel{};
  bool wsl = false;
  int glibc_minor = 0;
  std::string cpu{};
  std::vector<std::string> instruction_sets{};  // of "avx2", "avx512" and "neon"
  int cores = 0;
  std::optional<uint64_t> memory_total{};
  std::optional<uint64_t> memory_free{};
  std::optional<uint64_t> shm_total{};
  std::optional<uint64_t> shm_free{};
};

// One card as NVML sees it. A field that it lacks is empty.
struct Card {
  std::string problem{};
  std::optional<std::string> name{};
  std::optional<int> capability{};
  std::optional<std::string> vbios{};
  std::optional<std::string> inforom{};
  std::optional<uint64_t> memory_total{};
  std::optional<uint64_t> memory_free{};
  std::optional<uint64_t> memory_used{};
  std::optional<int> gpu_percent{};
  std::optional<int> memory_percent{};
  std::optional<int> power_milliwatts{};
  std::optional<int> power_limit_milliwatts{};
  std::optional<int> sm_mhz{};
  std::optional<int> max_sm_mhz{};
  std::optional<int> memory_mhz{};
  std::optional<int> max_memory_mhz{};
};

// NVML sees every card, whatever CUDA_VISIBLE_DEVICES says, and may order them unlike CUDA.
struct Nvml {
  std::string problem{};
  std::string driver_version{};  // "580.65.06"
  std::vector<Card> cards{};
};

// Read from its files, never imported.
struct Torch {
  std::string problem{};  // what is wrong with the files
  std::string version{};  // "2.11.0+cu130"
  std::string cuda{};     // "13.0"; empty for a build without CUDA
  std::string hip{};
  std::optional<bool> cxx11_abi{};
  std::vector<std::string> architectures{};  // "sm_90", "compute_120"
};

// What the file that `opsmith enable` writes did as Python started.
struct Dropin {
  std::string problem{};  // why the file is there and the drop-in is not on
  bool on = false;
  std::filesystem::path file{};
};

struct Python {
  std::string problem{};
  std::filesystem::path executable{};
  std::string version{};
  std::vector<std::filesystem::path> site_folders{};
  std::optional<Torch> torch{};    // empty if it is not installed
  std::string deepspeed{};         // its version
  std::optional<Dropin> dropin{};  // empty if Python did not answer
};

struct Machine {
  System system{};
  Driver driver{};
  Nvml nvml{};
  Python python{};
  Tools tools{};
  std::map<std::string, std::string> variables{};  // those that bear on a build, where they are set
};

// The command of the opsmith program that runs answer_driver_question. Users do not see it.
inline constexpr const char* kDriverCommand = "__ask-driver";

// Never throws or hangs for the machine's faults. `program` is the opsmith program, which asks the driver in a process
// of its own. `python` is the interpreter to describe; empty means the one that opsmith is installed in, else PATH's.
Machine probe_machine(const std::filesystem::path& program, const std::string& python,
                      std::chrono::milliseconds patience = kProbePatience);

// The other end: what `program` prints when it is given kDriverCommand and `question`.
std::string answer_driver_question(const std::string& question);

}  // namespace opsmith
