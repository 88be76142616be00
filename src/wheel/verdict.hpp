// Whether a wheel is what its builder wanted.
#pragma once

#include <string>
#include <vector>

#include "wheel/inspect.hpp"

namespace opsmith {

struct Wanted {
  std::vector<Architecture> architectures{};  // what the build was asked for
  bool by_name = false;                       // with --arch, so that nothing less will do
  bool has_cuda_sources = false;
};

struct WheelVerdict {
  std::vector<std::string> faults{};
  std::vector<std::string> warnings{};
};

WheelVerdict judge_wheel(const Inspection& inspection, const Wanted& wanted);

}  // namespace opsmith
