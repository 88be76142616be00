// Which GPU code a toolkit would make for a target.
#pragma once

#include <string>
#include <vector>

#include "probe/tools.hpp"
#include "resolve/gpu_target.hpp"

namespace opsmith {

struct ToolkitCode {
  std::vector<Architecture> code{};
  std::vector<Architecture> dropped{};  // wanted by the target, but not known to the toolkit
  bool leans_on_ptx = false;            // a GPU gets no machine code, so its driver has to compile
  std::string objection{};              // why the toolkit cannot serve the target at all
};

ToolkitCode code_for(const GpuTarget& target, const Toolkit& toolkit);

}  // namespace opsmith
