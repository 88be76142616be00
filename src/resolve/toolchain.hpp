// From what the machine has to what a build will use. It starts and reads nothing: what it must try, the caller tries.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "probe/tools.hpp"
#include "resolve/objections.hpp"

namespace opsmith {

struct Toolchain {
  Compiler compiler{};
  Toolkit toolkit{};  // this and the next are for CUDA only
  std::vector<Architecture> architectures{};
  std::vector<std::string> notes{};  // each candidate that came before these, with the reason; what was dropped
};

// "nvcc 12.8, gcc 12.2, sm_90" or "gcc 12.2".
std::string describe(const Toolchain& toolchain);

// The target with its list as that toolchain reads it: "all" spelt out, and what the toolkit lacks dropped.
GpuTarget settled(GpuTarget target, const Toolchain& toolchain);

class NoToolchain : public Error {
 public:
  using Error::Error;
};

// Compiles something with a toolchain. It gives nothing if that works, else one line that says why not.
using Trial = std::function<std::string(const Toolchain&)>;

// The most preferred toolchain that meets no objection and passes the trial. With none it throws NoToolchain, giving
// each candidate's reason and a fix.
Toolchain resolve(const Tools& tools, const Needs& needs, const Trial& trial);

// Why this one pair would be turned down for CUDA, or nothing if it would do.
std::string verdict_on(const Toolkit& toolkit, const Compiler& host, const Needs& needs, const Trial& trial);

}  // namespace opsmith
