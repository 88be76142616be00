#pragma once

#include <filesystem>

#include "build/manifest.hpp"

namespace opsmith {

// Where a build's scratch folder goes: in `preferred` if the back end's tools can bear its path, else among the
// temporary files. Throws Error if neither will do.
std::filesystem::path scratch_parent(const std::filesystem::path& preferred, Backend backend);

}  // namespace opsmith
