// Finds the C++ compilers and asks them what they are.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

std::vector<Compiler> probe_compilers(Search search, std::chrono::milliseconds patience);

}  // namespace opsmith
