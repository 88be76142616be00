#include "explain/obstacles.hpp"

#include "base/text.hpp"

namespace opsmith::explain {
namespace {

using Lines = std::vector<std::string>;

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

void check_toolkit(const Machine& machine, Lines& lines) {
  const Toolkit& toolkit = machine.tools.toolkits.front();
  if (!toolkit.problem.empty()) {
    lines.push_back(toolkit.origin + ": " + first_line(toolkit.problem) + "; set CUDA_HOME to a complete toolkit");
    return;
  }
  const std::string major = std::to_string(toolkit.version / 1000);
  const auto& torch = machine.python.torch;
  if (torch && !torch->cuda.empty() && !torch->cuda.starts_with(major + ".")) {
    lines.push_back(to_utf8(toolkit.nvcc) + " is CUDA " + major + ", but torch was built with " + torch->cuda +
                    "; set CUDA_HOME to a toolkit of that version");
  }
  if (machine.tools.compilers.empty()) return;
  const Compiler& compiler = machine.tools.compilers.front();
  const int limit = compiler.family == "gcc" ? toolkit.max_gcc : compiler.family == "clang" ? toolkit.max_clang : 0;
  if (limit != 0 && compiler.number.major > limit) {
    lines.push_back(compiler.origin + " is newer than " + compiler.family + " " + std::to_string(limit) +
                    ", the last that this nvcc accepts; set CC and CXX to an older one");
  }
}

}  // namespace

Lines obstacles_on(const Machine& machine, bool has_ninja) {
  Lines lines;
  if (machine.tools.compilers.empty()) {
    lines.emplace_back("there is no C++ compiler; install g++");
  } else if (const Compiler& compiler = machine.tools.compilers.front(); !compiler.problem.empty()) {
    lines.push_back(compiler.origin + ": " + first_line(compiler.problem) + "; set CXX to a compiler that works");
  }
  if (!has_ninja) lines.emplace_back("ninja is not on PATH; pip install ninja");

  const auto& torch = machine.python.torch;
  if (!torch && machine.python.problem.empty()) lines.emplace_back("torch is not installed; pip install torch");
  if (torch && !torch->hip.empty()) return lines;
  if (torch && torch->cuda.empty()) {
    lines.push_back("torch " + torch->version + " has no CUDA; for a CUDA extension, install a build that has");
  }
  if (machine.tools.toolkits.empty()) {
    lines.emplace_back("there is no CUDA toolkit; for a CUDA extension, install one and set CUDA_HOME");
  } else {
    check_toolkit(machine, lines);
  }
  if (machine.driver.gpus.empty() && !machine.variables.contains("TORCH_CUDA_ARCH_LIST")) {
    lines.emplace_back("no GPU is visible; for a CUDA extension, set TORCH_CUDA_ARCH_LIST");
  }
  return lines;
}

}  // namespace opsmith::explain
