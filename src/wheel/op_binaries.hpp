// One back end of an op, built for a wheel.
#pragma once

#include <vector>

#include "build/installed.hpp"
#include "build/provide.hpp"
#include "wheel/packing.hpp"

namespace opsmith {

struct OpBinaries {
  InstalledBackend record{};
  std::vector<Member> files{};  // the library and the op's own shared ones, named from the installed op's folder
  int glibc_minor = 0;
};

// Always compiles: what a cache holds may come from another compiler, and has this machine's paths in it. With no
// architectures asked for, it takes TORCH_CUDA_ARCH_LIST, or else a list for every GPU from the T4 up.
OpBinaries build_binaries(const Folders& folders, const Manifest& op, const Request& request, const Observer& observer);

}  // namespace opsmith
