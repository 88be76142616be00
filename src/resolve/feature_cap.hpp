// OPSMITH_CUDA, which makes a GPU run the code of an older generation.
#pragma once

#include <string>

#include "resolve/gpu_target.hpp"

namespace opsmith {

inline constexpr const char* kFeatureCapVariable = "OPSMITH_CUDA";

// The capability that the variable's value names, or 0 if it is empty or holds back nothing in the target. Throws Error
// if it names no generation.
int feature_cap(const std::string& value, const GpuTarget& target);

}  // namespace opsmith
