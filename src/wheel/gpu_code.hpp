// The GPU code that nvcc embedded in a file. It needs no cuobjdump, which PyPI's and conda's compilers come without.
#pragma once

#include <filesystem>
#include <vector>

#include "resolve/architecture.hpp"

namespace opsmith {

// Sorted, each once. Any kind of file will do. Throws Error if it cannot be read.
std::vector<Architecture> gpu_code_in(const std::filesystem::path& file);

}  // namespace opsmith
