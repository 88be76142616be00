// The command that would give a machine what it lacks.
#pragma once

#include <string>

#include "probe/tools.hpp"
#include "resolve/objections.hpp"

namespace opsmith {

std::string remedy_for(const Tools& tools, const Needs& needs);

// For a driver that offers no GPU.
std::string remedy_for(const Driver& driver);

}  // namespace opsmith
