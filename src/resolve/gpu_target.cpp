#include "resolve/gpu_target.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "resolve/remedy.hpp"

namespace opsmith {
namespace {

GpuTarget gpus_of(const Driver& driver, std::optional<int> device) {
  if (driver.gpus.empty()) {
    throw Error("there is no GPU to build for: " + driver.problem + "\n  fix: " + remedy_for(driver));
  }
  if (!device) return {.gpus = driver.gpus, .driver_version = driver.cuda_version};
  if (*device < 0 || static_cast<size_t>(*device) >= driver.gpus.size()) {
    throw Error("there is no GPU " + std::to_string(*device) + ": the driver sees " +
                std::to_string(driver.gpus.size()));
  }
  return {.gpus = {driver.gpus[static_cast<size_t>(*device)]}, .driver_version = driver.cuda_version};
}

GpuTarget supported_part(const GpuTarget& wanted, int min_capability) {
  GpuTarget supported{.driver_version = wanted.driver_version, .all_from = wanted.all_from};
  GpuTarget too_old;
  for (const Gpu& gpu : wanted.gpus) (gpu.capability < min_capability ? too_old : supported).gpus.push_back(gpu);
  for (const Architecture& code : wanted.architectures) {
    (code.capability < min_capability ? too_old : supported).architectures.push_back(code);
  }
  const std::string limit = "the op needs " + name_of(Architecture{min_capability}) + " or newer";
  if (describe(supported).empty()) {
    throw Error(limit + ", but the target is " + describe(wanted) + "\n  fix: use a newer GPU, or the CPU");
  }
  if (!describe(too_old).empty()) supported.notes.push_back("dropped " + describe(too_old) + ": " + limit);
  return supported;
}

ArchitectureList read_variable(const std::string& torch_cuda_arch_list) {
  try {
    return parse_architecture_list(torch_cuda_arch_list);
  } catch (const Error& error) {
    throw Error(std::string("TORCH_CUDA_ARCH_LIST: ") + error.what());
  }
}

Fit fit_on(const Gpu& gpu, const std::vector<Architecture>& code, bool ptx_loads) {
  Fit best = Fit::kNone;
  for (const Architecture& piece : code) {
    if (!runs_on(piece, gpu.capability)) continue;
    if (!piece.ptx) return Fit::kDirect;
    if (ptx_loads) best = Fit::kThroughPtx;
  }
  return best;
}

}  // namespace

std::string describe(const GpuTarget& target) {
  std::vector<std::string> names = names_of(target.architectures);
  for (const Gpu& gpu : target.gpus) {
    const std::string name = name_of(Architecture{gpu.capability}) + " (" + gpu.name + ")";
    if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
  }
  if (target.all_from) names.emplace_back("every architecture");
  return join(names, ", ");
}

GpuTarget target_gpus(const Driver& driver, std::optional<int> device, int min_capability) {
  return supported_part(gpus_of(driver, device), min_capability);
}

GpuTarget target_list(const ArchitectureList& list, const Driver& driver, int min_capability) {
  GpuTarget wanted = list.native ? gpus_of(driver, std::nullopt) : GpuTarget();
  wanted.architectures = list.listed;
  if (list.all) wanted.all_from = min_capability;
  return supported_part(wanted, min_capability);
}

GpuTarget default_target(const Driver& driver, const std::string& torch_cuda_arch_list, int min_capability) {
  const ArchitectureList list = driver.gpus.empty() ? read_variable(torch_cuda_arch_list) : ArchitectureList();
  return list.empty() ? target_gpus(driver, std::nullopt, min_capability) : target_list(list, driver, min_capability);
}

Fit fit_of(const std::vector<Architecture>& code, int toolkit_version, const GpuTarget& target) {
  if (target.all_from) return Fit::kNone;
  for (const Architecture& wanted : target.architectures) {
    if (std::find(code.begin(), code.end(), wanted) == code.end()) return Fit::kNone;
  }
  Fit worst = Fit::kDirect;
  for (const Gpu& gpu : target.gpus) {
    // A driver runs machine code from any toolkit of its major version, but reads no PTX newer than itself.
    if (cuda_major(toolkit_version) > cuda_major(target.driver_version)) return Fit::kNone;
    worst = std::min(worst, fit_on(gpu, code, toolkit_version <= target.driver_version));
  }
  return worst;
}

}  // namespace opsmith
