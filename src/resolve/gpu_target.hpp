// What a CUDA library is wanted for, and whether a given one will do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "probe/driver.hpp"
#include "resolve/architecture.hpp"

namespace opsmith {

// Either GPUs of this machine or a list of architectures; for a CPU library, neither.
struct GpuTarget {
  std::vector<Gpu> gpus{};
  int driver_version = 0;
  std::vector<Architecture> architectures{};
};

// "sm_90 (NVIDIA H100)" or "sm_75, compute_75".
std::string describe(const GpuTarget& target);

// The GPU with that index or, given none, all that the op supports. Throws Error if that leaves nothing.
GpuTarget target_gpus(const Driver& driver, std::optional<int> device, int min_capability);

// Drops the architectures that the op does not support. Throws Error if that leaves nothing.
GpuTarget target_architectures(const std::vector<Architecture>& architectures, int min_capability);

// From worst to best.
enum class Fit { kNone, kThroughPtx, kDirect };

// How well a library that holds `code`, from that CUDA toolkit, serves the target.
Fit fit_of(const std::vector<Architecture>& code, int toolkit_version, const GpuTarget& target);

}  // namespace opsmith
