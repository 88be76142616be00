// Whether an nvcc and a host compiler work together, which their versions do not settle.
#pragma once

#include <filesystem>
#include <string>

#include "probe/tools.hpp"

namespace opsmith {

// Compiles a few lines under that C++ standard, or nvcc's own if it is 0. It gives nothing if that works, else the
// first error. A pass is remembered in `cache`, if one is given, until a file that it read changes.
std::string try_pair(const Toolkit& toolkit, const Compiler& host, int standard, const std::filesystem::path& cache);

}  // namespace opsmith
