// Finds the CUDA toolkits and asks them what they are.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

// `more_variables` may name toolkits too, after CUDA_HOME and CUDA_PATH.
std::vector<Toolkit> probe_toolkits(const std::vector<std::filesystem::path>& site_folders,
                                    std::chrono::milliseconds patience,
                                    const std::vector<std::string>& more_variables = {},
                                    const Platform& platform = host_platform());

}  // namespace opsmith
