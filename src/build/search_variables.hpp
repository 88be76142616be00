// The variables in which gcc, clang and MSVC take more folders to search.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/user_path.hpp"
#include "probe/platform.hpp"

namespace opsmith {

inline constexpr const char* kHeaderVariables[] = {"CPATH", "CPLUS_INCLUDE_PATH", "INCLUDE"};
inline constexpr const char* kLibraryVariables[] = {"LIBRARY_PATH", "LIB"};

// Absolute. To gcc an empty item is the working folder, but it is what `CPATH=x:$CPATH` leaves, and is dropped here.
inline std::vector<std::filesystem::path> folders_in_variable(const char* variable) {
  std::vector<std::filesystem::path> folders;
  for (const std::string& item :
       split(environment_variable(variable), std::string(1, list_separator(host_platform())))) {
    folders.push_back(path_in_variable(variable, item));
  }
  return folders;
}

}  // namespace opsmith
