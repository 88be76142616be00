// Where a library tells the loader to look for the libraries that it needs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace opsmith {

// The absolute folders in its run path. None unless it is a 64-bit, little-endian ELF file.
std::vector<std::string> fixed_run_path_of(const std::filesystem::path& library);

}  // namespace opsmith
