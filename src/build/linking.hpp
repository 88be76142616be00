// What an op links beside its own code. Pure functions.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "build/manifest.hpp"
#include "probe/tools.hpp"

namespace opsmith {

// A manifest's `flags` by who needs them; -fopenmp is in both. Those for the link are spelt for the host compiler.
struct SortedFlags {
  std::vector<std::string> compile;
  std::vector<std::string> link;
};
SortedFlags sort_flags(const std::vector<std::string>& flags, Backend backend);

// True for "libx.so" and "libx.so.1.2".
bool is_shared_library(std::string_view name);

// True for "m", "pthread" and the like, which have no library of their own there.
bool is_part_of_windows_runtime(std::string_view name);

// Where a built op looks for copies of its own shared libraries, from its folder.
inline constexpr const char* kOwnFolder = "lib";

// The shared libraries that a built op loads, other than the system's.
struct Dependencies {
  std::vector<std::filesystem::path> own{};      // the op's, which are copied into its entry
  std::vector<std::filesystem::path> toolkit{};  // loaded from where they are
};

struct Linkage {
  std::vector<std::string> arguments;  // they follow the objects
  Dependencies dependencies;
};
Linkage link_libraries(const std::vector<std::string>& names, const std::vector<std::filesystem::path>& files,
                       const Toolkit& toolkit);

}  // namespace opsmith
