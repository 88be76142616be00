// `opsmith wheel`, where the source is an op.
#pragma once

#include <filesystem>
#include <optional>

#include "cli/commands.hpp"
#include "probe/machine.hpp"

namespace opsmith::cli {

// The user's Python. Throws Error if there is none that works.
Python python_for_wheels();

// Nothing unless `source` is an op.json, or a folder that has one and is not a Python project.
std::optional<std::filesystem::path> op_folder_in(const std::string& source);

ExitStatus run_op_wheel(const std::filesystem::path& folder, const std::filesystem::path& out,
                        const Arguments& arguments);

}  // namespace opsmith::cli
