// The compilers and CUDA toolkits that the environment points to, broken ones included, in the order of preference.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "os/process.hpp"

namespace opsmith {

struct Compiler {
  std::string origin{};   // "CXX=clang++" or "/usr/bin/g++"
  std::string problem{};  // why it does not run; if so, the fields below mean nothing
  Command command{};      // more than one word for "ccache g++"
  std::string version{};
  bool has_static_runtime = false;
};

struct Toolkit {
  std::string origin{};
  std::string problem{};
  std::filesystem::path nvcc{};
  int version = 0;  // as Driver::cuda_version
  std::vector<int> capabilities{};
  std::filesystem::path static_runtime{};  // empty if the toolkit has none
};

// Those that the variables name, then those on PATH.
std::vector<Compiler> probe_compilers(const std::vector<const char*>& variables);

// From CUDA_HOME, CUDA_PATH, PATH and the installer's default folder.
std::vector<Toolkit> probe_toolkits();

}  // namespace opsmith
