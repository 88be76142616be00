#include "resolve/remedy.hpp"

#include <algorithm>

namespace opsmith {
namespace {

constexpr int kOldestInCuda13 = 75;
constexpr const char* kInstallCompiler = "apt install g++ (or dnf install gcc-c++), version 11 or newer; or set CXX";

// CUDA 13, the first with a compiler on PyPI, starts at the T4 and needs a driver of its own major version.
bool needs_cuda_12(const GpuTarget& target) {
  const auto is_old = [](const auto& item) { return item.capability < kOldestInCuda13; };
  return cuda_major(target.driver_version) == 12 || std::any_of(target.gpus.begin(), target.gpus.end(), is_old) ||
         std::any_of(target.architectures.begin(), target.architectures.end(), is_old);
}

std::string install_toolkit(const GpuTarget& target) {
  if (!target.gpus.empty() && cuda_major(target.driver_version) < 12) {
    return "update the NVIDIA driver to 525 or newer, which runs CUDA 12";
  }
  if (needs_cuda_12(target)) return "conda install -c conda-forge cuda-nvcc cuda-version=12.8";
  return "pip install \"opsmith[nvcc]\"";
}

std::string install_library(const std::string& library, const Toolkit& toolkit) {
  const std::string release = cuda_version_name(toolkit.version);
  if (toolkit.kind == "pypi") return "pip install \"cuda-toolkit[all]==" + release + ".*\"";
  if (toolkit.kind == "conda") return "conda install -c conda-forge cuda-libraries-dev cuda-version=" + release;
  return "install the part of CUDA " + release + " that has lib" + library;
}

// conda's compilers bring an old glibc's headers, so they also mend a toolkit that is older than the system's glibc.
std::string install_host_compiler(const Toolkit& toolkit, const Needs& needs) {
  const std::string version = toolkit.max_gcc == 0 ? "" : "=" + std::to_string(toolkit.max_gcc);
  const std::string processor = needs.platform.processor == "x86_64" ? "64" : needs.platform.processor;
  return "conda install -c conda-forge gxx" + version + " sysroot_linux-" + processor + "=2.28";
}

}  // namespace

std::string remedy_for(const Tools& tools, const Needs& needs) {
  const auto is_usable = [&](const Compiler& compiler) { return objection_to(compiler, needs).empty(); };
  if (!needs.cuda) return kInstallCompiler;
  const bool has_compiler = std::any_of(tools.compilers.begin(), tools.compilers.end(), is_usable);

  for (const Toolkit& toolkit : tools.toolkits) {
    if (objection_to(toolkit, needs).empty())
      return has_compiler ? install_host_compiler(toolkit, needs) : kInstallCompiler;
  }
  Needs without_libraries = needs;
  without_libraries.libraries.clear();
  for (const Toolkit& toolkit : tools.toolkits) {
    if (objection_to(toolkit, without_libraries).empty())
      return install_library(missing_library(toolkit, needs), toolkit);
  }
  return install_toolkit(needs.target) + (has_compiler ? "" : std::string("; and ") + kInstallCompiler);
}

}  // namespace opsmith
