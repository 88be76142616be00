#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "build/plan.hpp"

namespace opsmith {

// Names a library by what goes into it: the platform, the interface's version, the flags, the libraries, the sources
// and every file that they include from the include path. No absolute path, time or compiler counts, so a moved folder
// keeps its key.
std::string content_key(const Blueprint& blueprint);

// The sources and included files that the key covers, by the paths that lead to them: links are not followed.
std::set<std::filesystem::path> source_files(const Blueprint& blueprint);

}  // namespace opsmith
