// `opsmith exec`, and the same for other commands that run someone else's build.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/commands.hpp"
#include "exec/prepare.hpp"
#include "resolve/architecture.hpp"

namespace opsmith::cli {

struct ExecRequest {
  Wishes wishes{};
  Variables variables{};  // set as well, over any of the toolchain's
  bool dry_run = false;
  std::filesystem::path first_on_path{};
  std::filesystem::path last_on_path{};
  std::filesystem::path sources{};  // the project's folder, if it is known
};

struct ExecResult {
  int status = 0;
  // What was asked of the build. Empty if it has no CUDA, as under a torch without it unless --arch insists.
  std::vector<Architecture> architectures{};
  std::filesystem::path toolkit_libraries{};  // their folder, if the loader would not find them
};

// Tells what it chose, runs the command and explains a failure. Throws Error if no toolchain can work.
ExecResult run_with_toolchain(const ExecRequest& request);

Subcommand exec_command();

}  // namespace opsmith::cli
