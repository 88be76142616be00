#include "resolve/gpu_target.hpp"

#include <algorithm>

#include "os/error.hpp"
#include "os/text.hpp"

namespace opsmith {
namespace {

[[noreturn]] void reject_as_too_old(const GpuTarget& target, int min_capability) {
  throw Error("the op needs " + name_of(Architecture{min_capability}) + " or newer, but the target is " +
              describe(target) + "\n  fix: use a newer GPU, or the CPU");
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
  return join(names, ", ");
}

GpuTarget target_gpus(const Driver& driver, std::optional<int> device, int min_capability) {
  if (driver.gpus.empty()) {
    throw Error("there is no GPU to build for: " + driver.problem +
                "\n  fix: to build for another machine, name its GPU: opsmith build --arch 9.0");
  }
  GpuTarget all{.gpus = driver.gpus, .driver_version = driver.cuda_version};
  if (device) {
    if (*device < 0 || static_cast<size_t>(*device) >= driver.gpus.size()) {
      throw Error("there is no GPU " + std::to_string(*device) + ": the driver sees " +
                  std::to_string(driver.gpus.size()));
    }
    all.gpus = {driver.gpus[static_cast<size_t>(*device)]};
  }
  GpuTarget supported = all;
  std::erase_if(supported.gpus, [&](const Gpu& gpu) { return gpu.capability < min_capability; });
  if (supported.gpus.empty()) reject_as_too_old(all, min_capability);
  return supported;
}

GpuTarget target_architectures(const std::vector<Architecture>& architectures, int min_capability) {
  GpuTarget supported{.architectures = architectures};
  std::erase_if(supported.architectures, [&](const Architecture& code) { return code.capability < min_capability; });
  if (supported.architectures.empty()) reject_as_too_old({.architectures = architectures}, min_capability);
  return supported;
}

Fit fit_of(const std::vector<Architecture>& code, int toolkit_version, const GpuTarget& target) {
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
