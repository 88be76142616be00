// What a CUDA library is wanted for, and whether a given one will do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "probe/driver.hpp"
#include "resolve/architecture_list.hpp"

namespace opsmith {

// GPUs of this machine, named architectures, or both; for a CPU library, neither.
struct GpuTarget {
  std::vector<Gpu> gpus{};
  int driver_version = 0;
  std::vector<Architecture> architectures{};
  std::optional<int> all_from{};     // also all that the toolkit has, from this capability up
  std::vector<std::string> notes{};  // on what was left out
};

// "sm_90 (NVIDIA H100)" or "sm_75, compute_75".
std::string describe(const GpuTarget& target);

// The GPU with that index or, given none, all that the op supports. Throws Error if that leaves nothing.
GpuTarget target_gpus(const Driver& driver, std::optional<int> device, int min_capability);

// Drops the architectures that the op does not support. Throws Error if that leaves nothing. The driver matters only
// to a list that says "native".
GpuTarget target_list(const ArchitectureList& list, const Driver& driver, int min_capability);

// The machine's GPUs or, where it has none, what `torch_cuda_arch_list` names.
GpuTarget default_target(const Driver& driver, const std::string& torch_cuda_arch_list, int min_capability);

// From worst to best.
enum class Fit { kNone, kThroughPtx, kDirect };

// How well a library that holds `code`, from that CUDA toolkit, serves the target. Nothing serves "all", whose meaning
// is not known until a toolkit is chosen.
Fit fit_of(const std::vector<Architecture>& code, int toolkit_version, const GpuTarget& target);

}  // namespace opsmith
