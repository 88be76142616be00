#pragma once

#include <filesystem>
#include <string>

#include "build/manifest.hpp"
#include "probe/platform.hpp"

namespace opsmith {

// True if the back end's tools, running on `host`, can work in a scratch folder under this path (UTF-8).
bool suits_tools(const std::string& path, Backend backend, const Platform& host);

// Where a build's scratch folder goes: in `preferred` if the back end's tools can bear its path, else among the
// temporary files. Throws Error if neither will do.
std::filesystem::path scratch_parent(const std::filesystem::path& preferred, Backend backend);

}  // namespace opsmith
