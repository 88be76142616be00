#include "resolve/toolkit_code.hpp"

#include <algorithm>
#include <optional>

#include "base/text.hpp"

namespace opsmith {
namespace {

// --list-gpu-code leaves out the names with a suffix.
bool has_code(const Toolkit& toolkit, const Architecture& code) {
  constexpr int kFirstWithOwnFeatures = 90;
  constexpr int kFirstWithFamily = 100;
  constexpr int kFirstToolkitWithFamilies = 12090;
  const std::vector<int>& known = toolkit.capabilities;
  if (std::find(known.begin(), known.end(), code.capability) == known.end()) return false;
  if (code.suffix == 'f') return code.capability >= kFirstWithFamily && toolkit.version >= kFirstToolkitWithFamilies;
  return code.suffix != 'a' || code.capability >= kFirstWithOwnFeatures;
}

// Machine code for that GPU or an earlier one of its major version, else the newest PTX that it can compile.
std::optional<Architecture> best_code_for(const Gpu& gpu, const Toolkit& toolkit) {
  for (const bool ptx : {false, true}) {
    for (auto known = toolkit.capabilities.rbegin(); known != toolkit.capabilities.rend(); ++known) {
      if (const Architecture code{*known, '\0', ptx}; runs_on(code, gpu.capability)) return code;
    }
  }
  return std::nullopt;
}

// As nvcc's own -arch=all: machine code for each, and PTX for the newest.
void add_all(const Toolkit& toolkit, int oldest, std::vector<Architecture>& code) {
  if (toolkit.capabilities.empty() || toolkit.capabilities.back() < oldest) return;
  for (const int capability : toolkit.capabilities) {
    if (capability >= oldest) code.push_back({capability});
  }
  code.push_back({toolkit.capabilities.back(), '\0', true});
}

}  // namespace

ToolkitCode code_for(const GpuTarget& target, const Toolkit& toolkit) {
  const std::string nvcc = "nvcc " + cuda_version_name(toolkit.version);
  ToolkitCode made;
  for (const Architecture& code : target.architectures) {
    (has_code(toolkit, code) ? made.code : made.dropped).push_back(code);
  }
  if (target.all_from) add_all(toolkit, *target.all_from, made.code);
  GpuTarget served{.driver_version = target.driver_version};
  for (const Gpu& gpu : target.gpus) {
    if (const std::optional<Architecture> best = best_code_for(gpu, toolkit)) {
      served.gpus.push_back(gpu);
      made.code.push_back(*best);
      made.leans_on_ptx = made.leans_on_ptx || best->ptx;
    } else {
      made.dropped.push_back({gpu.capability});
    }
  }
  sort_and_merge(made.dropped);
  sort_and_merge(made.code);

  if (made.code.empty()) return {.objection = nvcc + " has no " + describe(target)};
  if (fit_of(made.code, toolkit.version, served) == Fit::kNone) {
    return {.objection =
                nvcc + " is too new for the driver, which runs CUDA " + cuda_version_name(target.driver_version)};
  }
  return made;
}

}  // namespace opsmith
