// Names that Windows spells its own way: those of programs, and those in which case does not count.
#pragma once

#include <map>
#include <string>

#include "probe/platform.hpp"

namespace opsmith {

// "nvcc.exe" or "nvcc".
std::string program_name(const std::string& stem, const Platform& platform);

// This process's variables. On Windows their names are in capitals, so that "Path" is found as "PATH".
std::map<std::string, std::string> inherited_variables(const Platform& platform);

// Empty if it is not there.
std::string value_of(const std::map<std::string, std::string>& variables, const std::string& name);

}  // namespace opsmith
