// Runs an op's check in this process.
#pragma once

#include <filesystem>

#include "build/manifest.hpp"

namespace opsmith::check {

// Loads the library and makes the calls in the folder's check.json, if it has one. A CUDA library must lie in its cache
// entry, and runs on the first GPU that its code fits. Throws Error at the first thing that is wrong.
void run_check(const std::filesystem::path& op_folder, Backend backend, const std::filesystem::path& library);

}  // namespace opsmith::check
