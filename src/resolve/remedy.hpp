// The command that would give a machine the toolchain that it lacks.
#pragma once

#include <string>

#include "probe/tools.hpp"
#include "resolve/objections.hpp"

namespace opsmith {

std::string remedy_for(const Tools& tools, const Needs& needs);

}  // namespace opsmith
