// Finds the CUDA toolkits and asks them what they are.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

std::vector<Toolkit> probe_toolkits(const std::vector<std::filesystem::path>& site_folders,
                                    std::chrono::milliseconds patience);

}  // namespace opsmith
