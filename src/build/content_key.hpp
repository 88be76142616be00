#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "build/plan.hpp"

namespace opsmith {

// Names a library by what the op brings to it: the platform, the interface's version, the flags, the libraries, the
// sources, and every file that the include path or a relative path in a flag leads to. No time, compiler or path of the
// op's folder counts, so a moved folder keeps its key. inputs.hpp covers what the machine brings.
std::string content_key(const Blueprint& blueprint);

struct KeyScope {
  std::set<std::filesystem::path> files{};            // by the paths that lead to them: links are not followed
  std::set<std::filesystem::path> headers_not_found;  // as the sources name them; the machine is to supply those
};
KeyScope scope_of_key(const Blueprint& blueprint);

}  // namespace opsmith
