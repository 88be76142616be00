// What the process inherits: variables, the search path, its share of the machine.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace opsmith {

// UTF-8. Empty if the variable is not set.
std::string environment_variable(const char* name);

// An absolute path, with links left as they are. A name with no folder in it is looked for on PATH.
std::optional<std::filesystem::path> find_program(const std::string& name);

// Where programs keep the user's caches. Empty if the user has no home folder.
std::filesystem::path user_cache_folder();

// The cores that this process may run on; at least one.
int usable_cores();

// N in the running glibc's version 2.N, or 0 under another C library.
int glibc_minor();

}  // namespace opsmith
