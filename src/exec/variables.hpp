// The variables that setuptools, torch, CMake and nvcc read. Pure: what must be looked at, the caller looks at.
#pragma once

#include <functional>

#include "exec/situation.hpp"
#include "exec/toolkit_view.hpp"

namespace opsmith {

struct Settings {
  Variables variables{};  // all that the build is meant to read, those kept from the user included
  std::vector<std::string> notes{};
};

struct Lookups {
  // As find_program, but empty if there is none.
  std::function<std::filesystem::path(const std::string& name)> find;
  std::function<bool(const std::filesystem::path&, const std::filesystem::path&)> same_file;
  // Why the chosen nvcc cannot have this program as its host compiler, or nothing.
  std::function<std::string(const std::filesystem::path& program)> try_host;
};

// A value of the user's stays if it works with the toolchain, and is named in a note if not.
Settings settings_for(const Situation& situation, const Toolchain& toolchain, const ToolkitHome& home,
                      const Lookups& lookups);

}  // namespace opsmith
