// From what the machine has to what a build will use. Pure functions: they start and read nothing.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "probe/tools.hpp"
#include "resolve/gpu_target.hpp"

namespace opsmith {

struct Toolchain {
  Compiler compiler{};
  Toolkit toolkit{};  // this and the next are for CUDA only
  std::vector<Architecture> architectures{};
  std::vector<std::string> turned_down{};  // each candidate that came before those chosen, with the reason
};

// Both take the first candidate that suits. With none they throw Error, giving each one's reason.
Toolchain resolve_cpu(const std::vector<Compiler>& compilers);
Toolchain resolve_cuda(const std::vector<Compiler>& compilers, const std::vector<Toolkit>& toolkits,
                       const GpuTarget& target);

// nvcc runs its stages through a shell, with paths in double quotes. True if the shell would leave this text alone.
bool survives_nvcc(std::string_view text);

}  // namespace opsmith
