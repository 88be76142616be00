// From the user's command to all that is needed to run it on this machine.
#pragma once

#include "exec/variables.hpp"

namespace opsmith {

struct Wishes {
  Command command{};
  std::string architectures{};
  std::string python{};  // whose torch to suit; empty means the one that the command seems to use
  bool cpu_only = false;
  bool ignores_torch = false;
  bool may_need_no_tools = false;  // then it goes without CUDA, or without a compiler, sooner than be refused
  bool makes_wheel = false;        // though the command may not show it
};

struct Prepared {
  Command command{};
  Settings settings{};
  Toolchain toolchain{};
  TorchNeeds torch{};
  std::filesystem::path cache{};              // empty if there is none that can be trusted
  std::filesystem::path toolkit_libraries{};  // as ToolkitHome::run_folder
};

// Throws Error, with the fix, if no toolchain can work. `program` is the opsmith program.
Prepared prepare(const Wishes& wishes, const std::filesystem::path& program);

}  // namespace opsmith
