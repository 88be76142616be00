#pragma once

#include <filesystem>

#include "cli/commands.hpp"

namespace opsmith::cli {

Subcommand explain_command();

// Prints to standard error why a command failed, from its log. A log that cannot be read is said so, not thrown.
// Returns the id of the cause, or nothing.
std::string explain_failure(const std::filesystem::path& log);

}  // namespace opsmith::cli
