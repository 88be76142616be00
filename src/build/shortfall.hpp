// Words for a library that the package or a wheel lacks, or that does not suit this machine's GPU.
#pragma once

#include <string>
#include <vector>

#include "build/folders.hpp"
#include "build/manifest.hpp"
#include "resolve/gpu_target.hpp"

namespace opsmith {

// "holds sm_80 from CUDA 12.8, but the driver runs CUDA 11.8; one for CUDA 12.0 or newer would run it".
std::string describe_shortfall(const std::vector<Architecture>& code, int toolkit_version, const GpuTarget& target);

// `failure`, of a build for the target, with a line on each CUDA library of that op in the package that will not do.
std::string with_packaged_code(const std::string& failure, const Folders& folders, const std::string& op,
                               const GpuTarget& target);

// Says that the install tried to build this back end of a bundled op, and why it could not. Otherwise empty.
std::string failure_at_install(const Folders& folders, const Manifest& op, Backend backend);

}  // namespace opsmith
