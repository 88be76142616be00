// The program's commands. Each has a file of its own, which disable shares with enable.
#pragma once

#include <string_view>
#include <vector>

#include "cli/arguments.hpp"

namespace opsmith::cli {

enum class ExitStatus { kDone = 0, kFailed = 1, kWrongUsage = 2 };

struct Subcommand {
  std::string_view name;
  std::string_view synopsis;  // what follows the name
  std::string_view summary;
  std::string_view details;
  std::vector<Option> options;
  ExitStatus (*run)(const Arguments& arguments);
};

Subcommand report_command();
Subcommand build_command();
Subcommand cache_command();
Subcommand generate_command();
Subcommand quantize_command();
Subcommand wheel_command();
Subcommand enable_command();
Subcommand disable_command();

}  // namespace opsmith::cli
