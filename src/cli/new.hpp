#pragma once

#include "cli/commands.hpp"

namespace opsmith::cli {

Subcommand new_command();

}  // namespace opsmith::cli
