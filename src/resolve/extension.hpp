// A toolchain for someone else's build. Where there is a torch, it must suit that too. Pure, as toolchain.hpp is.
#pragma once

#include <optional>
#include <string>

#include "probe/machine.hpp"
#include "probe/torch_rules.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

// All is 0 or empty where there is no torch.
struct TorchNeeds {
  std::string version{};
  int cuda = 0;  // as Driver::cuda_version
  TorchRules rules{};
};

TorchNeeds needs_of(const std::optional<Torch>& torch, const TorchRules& rules);

// Why torch would refuse this as CXX, or nothing. `toolkit` is the empty one in a build without CUDA.
std::string torch_objection_to(const Compiler& compiler, const Toolkit& toolkit, const TorchNeeds& torch);

// As resolve. A toolkit must have torch's major version, and one with its minor too comes first.
Toolchain resolve_extension(Tools tools, const Needs& needs, const TorchNeeds& torch, const Trial& trial);

}  // namespace opsmith
