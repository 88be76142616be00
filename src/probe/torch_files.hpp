// What torch's files say about it. Importing it would take seconds, and fails just when a report is wanted.
#pragma once

#include "probe/machine.hpp"

namespace opsmith {

// `package` is the folder that holds version.py.
Torch read_torch(const std::filesystem::path& package, const Platform& platform = host_platform());

}  // namespace opsmith
