// The folders and files that an op's flags name. A relative one is from the op's folder, where the tools run.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "build/plan.hpp"

namespace opsmith {

struct FlagPaths {
  using Paths = std::vector<std::filesystem::path>;

  Paths header_folders;   // -I, -isystem
  Paths forced_headers;   // -include
  Paths library_folders;  // -L
  Paths libraries;        // the names that the files of -l and of "libraries" may have
  Paths other_files;      // response files, linker scripts, profiles, archives and objects
};

// As they are written, in gcc's, nvcc's or MSVC's spelling, also inside -Xcompiler and -Wl.
FlagPaths paths_in_flags(const Blueprint& blueprint);

// Those of the libraries and other files that exist and are reached by a relative path.
std::vector<std::filesystem::path> own_files_in_flags(const Blueprint& blueprint);

}  // namespace opsmith
