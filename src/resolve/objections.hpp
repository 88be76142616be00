// What speaks against a tool before anything is compiled. Each function gives one line, or nothing if all is well.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "probe/platform.hpp"
#include "probe/tools.hpp"
#include "resolve/gpu_target.hpp"

namespace opsmith {

// What one back end of an op asks of its tools.
struct Needs {
  Platform platform{};
  bool cuda = false;
  GpuTarget target{};
  std::vector<std::string> libraries{};
  bool any_host_compiler = false;  // the user has switched nvcc's own check off
  bool is_op = true;               // someone else's build needs neither C++20 nor the static runtime
};

std::string objection_to(const Compiler& compiler, const Needs& needs);
std::string objection_to(const Toolkit& toolkit, const Needs& needs);
std::string objection_to(const Toolkit& toolkit, const Compiler& host, const Needs& needs);

// True too for a family that is not known.
bool has_cpp20(const Compiler& compiler);

// The first of the op's libraries that is NVIDIA's and is not in the toolkit.
std::string missing_library(const Toolkit& toolkit, const Needs& needs);

bool allows_any_host_compiler(std::string_view nvcc_flags);

// "gcc 12.2" and "nvcc 12.8".
std::string short_name(const Compiler& compiler);
std::string short_name(const Toolkit& toolkit);

// "msvc 19.39" for a _MSC_VER of 1939.
std::string msvc_name(int version);

// nvcc runs its stages through a shell, with paths in double quotes. True if the shell would leave this text alone.
bool survives_nvcc(std::string_view text);

}  // namespace opsmith
