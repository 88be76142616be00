#pragma once

#include <string>

#include "build/plan.hpp"

namespace opsmith {

// Names a library by what goes into it: the platform, the interface's version, the flags, the libraries, the sources
// and every file that they include from the include path. No absolute path, time or compiler counts, so a moved folder
// keeps its key.
std::string content_key(const Blueprint& blueprint);

}  // namespace opsmith
