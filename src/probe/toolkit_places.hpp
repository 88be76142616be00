// Where CUDA toolkits may be. Nothing is run.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

// In order of preference.
enum class Place { kVariable, kPath, kEnvironment, kSystem };

struct FoundToolkit {
  Place place{};
  Toolkit toolkit{};  // its origin and variable, and its nvcc or else a problem
};

// Each nvcc once, by order of place. Scripts that hand over to another nvcc are not seen through.
std::vector<FoundToolkit> find_toolkits(const std::vector<std::filesystem::path>& site_folders,
                                        const std::vector<std::string>& more_variables, const Platform& platform);

}  // namespace opsmith
