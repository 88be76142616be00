#include "resolve/remedy.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/text.hpp"
#include "resolve/toolkit_code.hpp"

namespace opsmith {
namespace {

constexpr int kOldestInCuda12 = 50;
constexpr int kOldestInCuda13 = 75;
constexpr const char* kInstallCompiler = "apt install g++ (or dnf install gcc-c++), version 11 or newer; or set CXX";
// The workload's recommended parts include the Windows SDK.
constexpr const char* kInstallMsvc =
    "winget install Microsoft.VisualStudio.2022.BuildTools --override \"--passive --wait --add "
    "Microsoft.VisualStudio.Workload.VCTools --includeRecommended\"";
constexpr const char* kInstallOlderMsvc =
    "in the Visual Studio Installer for 2022, add the component \"MSVC v143 - VS 2022 C++ x64/x86 build tools "
    "(v14.39-17.9)\"";
constexpr int kFirstToolkitForMsvc1940 = 12040;

constexpr const char* kOrMend = "; or mend a fault listed above";

// The probe's words for each fault, which are all that a recorded machine has of it.
constexpr std::pair<std::string_view, const char*> kDriverFixes[] = {
    {"no NVIDIA driver is installed", "if there is an NVIDIA GPU here, install its driver, 525 or newer"},
    {"CUDA_VISIBLE_DEVICES", "unset CUDA_VISIBLE_DEVICES"},
    {"kernel module differ", "reboot"},
    {"stub", "take the toolkit's stubs folder out of LD_LIBRARY_PATH"},
    {"forward-compatibility",
     "take the compat folder out of LD_LIBRARY_PATH, or reboot if the driver was just upgraded"},
    {"fabric manager", "systemctl start nvidia-fabricmanager"},
    {"container", "start the container with --gpus all"}};

bool wants_older_than(const GpuTarget& target, int capability) {
  const auto is_older = [&](const auto& item) { return item.capability < capability; };
  return std::all_of(target.gpus.begin(), target.gpus.end(), is_older) && !target.all_from &&
         std::all_of(target.architectures.begin(), target.architectures.end(), is_older);
}

// A name amid those that a toolkit has, but not one of them, is likelier a slip than a reason for another toolkit.
std::string correct_the_list(const Toolkit& toolkit, const GpuTarget& target) {
  const std::vector<int>& known = toolkit.capabilities;
  const auto is_amid = [&](const Architecture& code) {
    return code.capability >= known.front() && code.capability <= known.back();
  };
  if (known.empty() || !target.gpus.empty() || code_for(target, toolkit).objection.empty() ||
      !std::all_of(target.architectures.begin(), target.architectures.end(), is_amid)) {
    return {};
  }
  std::vector<std::string> names;
  names.reserve(known.size());
  for (const int capability : known) names.push_back(name_of(Architecture{capability}));
  return "name one that " + short_name(toolkit) + " has: " + join(names, ", ");
}

// CUDA 13 is the first with a compiler on PyPI.
std::string install_toolkit(const GpuTarget& target) {
  if (wants_older_than(target, kOldestInCuda12)) return "use a newer GPU, or the CPU: CUDA 12 starts at sm_50";
  if (!target.gpus.empty() && cuda_major(target.driver_version) < 12) {
    return "update the NVIDIA driver to 525 or newer, which runs CUDA 12";
  }
  if (cuda_major(target.driver_version) == 12 || wants_older_than(target, kOldestInCuda13)) {
    return "conda install -c conda-forge cuda-nvcc cuda-version=12.8";
  }
  return "pip install \"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>=13\"";
}

std::string install_library(const std::string& library, const Toolkit& toolkit) {
  const std::string release = cuda_version_name(toolkit.version);
  if (toolkit.kind == "pypi") return "pip install \"cuda-toolkit[all]==" + release + ".*\"";
  if (toolkit.kind == "conda") return "conda install -c conda-forge cuda-libraries-dev cuda-version=" + release;
  return "install the part of CUDA " + release + " that has lib" + library;
}

std::string install_compiler(const Tools& tools, const Needs& needs) {
  if (needs.platform.system != "windows") return kInstallCompiler;
  const auto lacks_sdk = [](const Compiler& compiler) { return compiler.problem.starts_with("it has no Windows SDK"); };
  if (std::any_of(tools.compilers.begin(), tools.compilers.end(), lacks_sdk)) {
    return "in the Visual Studio Installer, add the component \"Windows 11 SDK\"";
  }
  return kInstallMsvc;
}

// conda's compilers bring an old glibc's headers, so they also mend a toolkit that is older than the system's glibc.
std::string install_host_compiler(const Toolkit& toolkit, const Needs& needs) {
  if (needs.platform.system == "windows") {
    return toolkit.version < kFirstToolkitForMsvc1940 ? kInstallOlderMsvc : kInstallMsvc;
  }
  const std::string version = toolkit.max_gcc == 0 ? "" : "=" + std::to_string(toolkit.max_gcc);
  const std::string processor = needs.platform.processor == "x86_64" ? "64" : needs.platform.processor;
  return "conda install -c conda-forge gxx" + version + " sysroot_linux-" + processor + "=2.28";
}

}  // namespace

std::string remedy_for(const Tools& tools, const Needs& needs) {
  const auto is_usable = [&](const Compiler& compiler) { return objection_to(compiler, needs).empty(); };
  const bool has_compiler = std::any_of(tools.compilers.begin(), tools.compilers.end(), is_usable);
  const std::string compiler_fix = install_compiler(tools, needs);
  if (!needs.cuda) return compiler_fix + (has_compiler ? kOrMend : "");

  for (const Toolkit& toolkit : tools.toolkits) {
    if (objection_to(toolkit, needs).empty())
      return has_compiler ? install_host_compiler(toolkit, needs) : compiler_fix;
  }
  Needs without_libraries = needs;
  without_libraries.libraries.clear();
  for (const Toolkit& toolkit : tools.toolkits) {
    if (objection_to(toolkit, without_libraries).empty())
      return install_library(missing_library(toolkit, needs), toolkit);
  }
  for (const Toolkit& toolkit : tools.toolkits) {
    if (std::string fix = correct_the_list(toolkit, needs.target); !fix.empty()) return fix;
  }
  const auto is_broken = [](const Toolkit& toolkit) { return !toolkit.problem.empty(); };
  return install_toolkit(needs.target) + (has_compiler ? "" : "; and " + compiler_fix) +
         (std::any_of(tools.toolkits.begin(), tools.toolkits.end(), is_broken) ? kOrMend : "");
}

std::string remedy_for(const Driver& driver) {
  const auto* known = std::find_if(std::begin(kDriverFixes), std::end(kDriverFixes), [&](const auto& fix) {
    return driver.problem.find(fix.first) != std::string::npos;
  });
  return std::string(known != std::end(kDriverFixes) ? known->second
                                                     : "see what nvidia-smi says; a reboot mends most") +
         "; to build for another machine, name its GPU: --arch 9.0, or TORCH_CUDA_ARCH_LIST=9.0";
}

}  // namespace opsmith
