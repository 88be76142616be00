// A build whose library is to leave this machine.
#pragma once

#include "build/plan.hpp"

namespace opsmith {

// Changes a plan so that its library holds no path, time or temporary name, and looks for the toolkit's libraries
// where pip and conda put them, from its place in an installed wheel. A pure function.
Plan portable(Plan plan, const Blueprint& blueprint, const Toolchain& toolchain);

}  // namespace opsmith
