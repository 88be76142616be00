// Paths as users give them, in arguments, variables and files. No shell has seen most of those.
#pragma once

#include <filesystem>
#include <string>

namespace opsmith {

// Replaces a leading "~" or "~name" with that home folder. Any other text stays, as does an unknown name.
std::string expand_home(const std::string& text);

// Absolute, with "~" expanded.
std::filesystem::path user_path(const std::string& text);

// The same for the value of a variable, or a part of it. A value that the process had when opsmith was loaded is taken
// from the working folder of that time, so a later chdir does not change what it names.
std::filesystem::path path_in_variable(const std::string& variable, const std::string& text);

// The working folder when opsmith was loaded. Empty if that folder had been removed.
const std::filesystem::path& starting_folder();

}  // namespace opsmith
