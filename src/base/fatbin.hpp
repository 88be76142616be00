// The GPU code that nvcc embedded in a file. It needs no cuobjdump, which PyPI's and conda's compilers come without.
#pragma once

#include <vector>

#include "base/architecture.hpp"
#include "base/binary_reader.hpp"

namespace opsmith {

// In the file's order, with repeats. Any kind of file will do. Throws Error if it cannot be read.
std::vector<Architecture> gpu_code_in(BinaryReader file);

}  // namespace opsmith
