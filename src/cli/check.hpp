// Runs an op's check.json in a child process, so that a crash or a hang costs one line.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "build/manifest.hpp"

namespace opsmith::cli {

inline constexpr const char* kCheckCommand = "__check";

// Empty if the library passed, else one line that says what went wrong.
std::string check_in_child(const std::filesystem::path& op_folder, Backend backend,
                           const std::filesystem::path& library);

// The other end; `words` follow kCheckCommand. Throws Error if the check fails.
void run_check_command(const std::vector<std::string>& words);

}  // namespace opsmith::cli
