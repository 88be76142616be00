// `opsmith exec`, and the same for other commands that run someone else's build.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "os/process.hpp"
#include "resolve/architecture.hpp"

namespace opsmith::cli {

struct ExecRequest {
  Command command{};
  std::string architectures{};                     // as typed after --arch, or empty
  std::map<std::string, std::string> variables{};  // set as well, over any of the toolchain's
  bool dry_run = false;
  std::string python{};  // whose torch to suit; empty means the command's own, else opsmith's
  bool cpu_only = false;
  bool ignores_torch = false;
  std::filesystem::path tools_folder{};  // goes first on PATH
};

struct ExecResult {
  int status = 0;
  // What was asked of the build. Empty if it has no CUDA, as under a torch without it unless --arch insists.
  std::vector<Architecture> architectures{};
  std::filesystem::path log{};  // empty if none was kept
};

// Tells what it chose, runs the command and explains a failure. Throws Error if no toolchain can work.
ExecResult run_with_toolchain(const ExecRequest& request);

Subcommand exec_command();

}  // namespace opsmith::cli
