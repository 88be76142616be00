// For a log that lacks its cause: what on a machine would stop torch from building an extension.
#pragma once

#include <string>
#include <vector>

#include "probe/machine.hpp"

namespace opsmith::explain {

// A line for each, with its fix. Like torch, it takes the first toolkit and the first compiler, not the best.
std::vector<std::string> obstacles_on(const Machine& machine, bool has_ninja);

}  // namespace opsmith::explain
