// Gives a build the toolchain that suits it.
#pragma once

#include <functional>
#include <string>

#include "build/folders.hpp"
#include "build/manifest.hpp"
#include "build/observer.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

// `nvcc_flags` is what the environment adds to each nvcc command.
Needs needs_of(const Manifest& op, Backend backend, const GpuTarget& target, const Platform& platform,
               const std::string& nvcc_flags);

// Calls `build` with the best toolchain here for that platform. A build that works is its own trial. After a
// CompileError the trial compile tells whose fault it was: the op's, and the error stands, or the toolchain's, and the
// next one has its turn.
void build_with_best_toolchain(const Folders& folders, const Manifest& op, Backend backend, const Platform& platform,
                               const GpuTarget& target, const Observer& observer,
                               const std::function<void(const Toolchain&)>& build);

}  // namespace opsmith
