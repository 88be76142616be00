// What the process inherits: variables, the search path, its share of the machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

// UTF-8. Empty if the variable is not set.
std::string environment_variable(const char* name);

// True also if it is set to nothing.
bool has_variable(const char* name);

std::map<std::string, std::string> variables_starting_with(std::string_view prefix);

// The folders of PATH, in order.
std::vector<std::filesystem::path> search_path();

// An absolute path, with links left as they are. A name with no folder in it is looked for on PATH, and "~" is
// expanded.
std::optional<std::filesystem::path> find_program(const std::string& name);

// That user's, or with no name this one's. Empty if there is none.
std::filesystem::path home_folder(const std::string& user = "");

// Where programs keep the user's caches. Empty if the user has no home folder.
std::filesystem::path user_cache_folder();

// The cores that this process's affinity and CPU quota let it keep busy; at least one.
int usable_cores();

// In bytes, as the process's control group caps them. Cache that can be dropped counts as free.
std::optional<uint64_t> total_memory();
std::optional<uint64_t> free_memory();

// "6.1.0-18-amd64"
std::string kernel_release();

// N in the running glibc's version 2.N, or 0 under another C library.
int glibc_minor();

}  // namespace opsmith
