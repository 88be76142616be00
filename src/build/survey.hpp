// What each op can do on a machine: this one, or one whose facts were recorded.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "build/manifest.hpp"
#include "build/trial.hpp"
#include "probe/machine.hpp"

namespace opsmith {

enum class Status { kReady, kBuildable, kUnavailable };

constexpr const char* name_of(Status status) {
  return status == Status::kReady ? "ready" : status == Status::kBuildable ? "buildable" : "unavailable";
}

struct OpState {
  std::string name;
  Backend backend = Backend::kCpu;
  Status status = Status::kUnavailable;
  std::string reason{};  // the first line stands alone
  std::string fix{};
  std::filesystem::path library{};
  std::vector<Architecture> architectures{};
  std::vector<std::string> notes{};

  // From the message of an Error, which may end with a fix.
  void set_unavailable(const std::string& message);
};

// A trial compile is a fact too. For the CPU, `nvcc` and `architectures` are empty.
struct TrialOutcome {
  Command compiler;
  std::string nvcc;
  std::vector<std::string> architectures;
  std::string problem{};
};

struct PairVerdict {
  Toolkit toolkit;
  Compiler compiler;
  std::string problem;
};

class Survey {
 public:
  // Of this machine: it looks in the caches and runs trial compiles, but builds no op.
  Survey(Machine machine, const Folders& folders, const Observer& observer);
  // Of a recorded machine. Nothing is ready there, since its libraries are not here to look at.
  Survey(Machine machine, std::vector<TrialOutcome> trials);

  const Machine& machine() const { return machine_; }
  const std::vector<TrialOutcome>& trials() const { return outcomes_; }

  OpState state_of(const Manifest& op, Backend backend);

  // Every toolkit with every compiler, broken ones aside.
  std::vector<PairVerdict> judge_pairs();

  // The value of a variable on the machine; empty if it is not set.
  std::string variable(const std::string& name) const;

 private:
  struct Here {
    Folders folders;
    Trials trials;
  };

  OpState state_from_sources(const Manifest& op, Backend backend);
  GpuTarget target_of(const Manifest& op, Backend backend) const;
  int cap_for(Backend backend, const GpuTarget& target) const;
  bool find_library(const Manifest& op, const GpuTarget& target, OpState& state) const;
  void require_libraries(const Toolchain& toolchain, const Needs& needs, const Blueprint& op);
  std::string nvcc_flags() const;
  std::string try_out(const Toolchain& toolchain, const Needs& needs);

  Machine machine_;
  std::optional<Here> here_;
  std::vector<TrialOutcome> outcomes_;
};

}  // namespace opsmith
