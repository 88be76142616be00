#include "resolve/toolchain.hpp"

#include <algorithm>
#include <optional>

#include "os/error.hpp"
#include "os/text.hpp"

namespace opsmith {
namespace {

constexpr int kFirstToolkitWithCpp20 = 12000;
constexpr const char* kUnsafePath = "nvcc would hand the $, ` or quote in its path to a shell";

// The first candidate for which `objection` gives an empty string, or null.
template <class Candidate, class Objection>
const Candidate* choose(const std::vector<Candidate>& candidates, std::vector<std::string>& turned_down,
                        Objection objection) {
  for (const Candidate& candidate : candidates) {
    const std::string reason = candidate.problem.empty() ? objection(candidate) : candidate.problem;
    if (reason.empty()) return &candidate;
    turned_down.push_back(candidate.origin + "  " + reason);
  }
  return nullptr;
}

[[noreturn]] void give_up(std::string message, const std::vector<std::string>& turned_down, const std::string& fix) {
  for (const std::string& line : turned_down) message += "\n  " + line;
  throw Error(message + "\n  fix: " + fix);
}

template <class Objection>
void choose_compiler(Toolchain& toolchain, const std::vector<Compiler>& compilers, Objection objection) {
  const Compiler* compiler = choose(compilers, toolchain.turned_down, objection);
  if (compiler == nullptr) {
    give_up("no usable C++ compiler in CXX or on PATH", toolchain.turned_down,
            "install g++ 11 or newer (apt install g++, dnf install gcc-c++), or set CXX");
  }
  toolchain.compiler = *compiler;
}

// Machine code for that GPU or an earlier one of its major version, else the newest PTX that it can compile.
std::optional<Architecture> best_code_for(const Gpu& gpu, const Toolkit& toolkit) {
  for (const bool ptx : {false, true}) {
    for (auto known = toolkit.capabilities.rbegin(); known != toolkit.capabilities.rend(); ++known) {
      if (const Architecture code{*known, '\0', ptx}; runs_on(code, gpu.capability)) return code;
    }
  }
  return std::nullopt;
}

std::vector<Architecture> code_for(const GpuTarget& target, const Toolkit& toolkit) {
  std::vector<Architecture> code = target.architectures;
  for (const Gpu& gpu : target.gpus) {
    const std::optional<Architecture> best = best_code_for(gpu, toolkit);
    if (best && std::find(code.begin(), code.end(), *best) == code.end()) code.push_back(*best);
  }
  return code;
}

std::string objection_to(const Toolkit& toolkit, const GpuTarget& target) {
  const std::string nvcc = "nvcc " + cuda_version_name(toolkit.version);
  const std::vector<int>& known = toolkit.capabilities;
  if (toolkit.version < kFirstToolkitWithCpp20) return nvcc + " has no C++20, which came with 12.0";
  if (toolkit.static_runtime.empty()) return "it has no libcudart_static.a";
  if (!survives_nvcc(to_utf8(toolkit.nvcc))) return kUnsafePath;
  for (const Architecture& code : target.architectures) {
    if (std::find(known.begin(), known.end(), code.capability) == known.end()) return nvcc + " has no " + name_of(code);
  }
  for (const Gpu& gpu : target.gpus) {
    if (!best_code_for(gpu, toolkit)) return nvcc + " has no " + name_of(Architecture{gpu.capability});
  }
  if (fit_of(code_for(target, toolkit), toolkit.version, target) == Fit::kNone) {
    return nvcc + " is too new for the driver, which runs CUDA " + cuda_version_name(target.driver_version);
  }
  return {};
}

}  // namespace

Toolchain resolve_cpu(const std::vector<Compiler>& compilers) {
  Toolchain toolchain;
  choose_compiler(toolchain, compilers, [](const Compiler&) { return std::string(); });
  return toolchain;
}

Toolchain resolve_cuda(const std::vector<Compiler>& compilers, const std::vector<Toolkit>& toolkits,
                       const GpuTarget& target) {
  Toolchain toolchain;
  const Toolkit* toolkit = choose(toolkits, toolchain.turned_down,
                                  [&](const Toolkit& candidate) { return objection_to(candidate, target); });
  if (toolkit == nullptr) {
    const int driver_major = cuda_major(target.driver_version);
    const std::string wanted = driver_major == 0 ? "a CUDA" : "a CUDA " + std::to_string(driver_major);
    give_up("no usable CUDA toolkit for " + describe(target) + " in CUDA_HOME, in CUDA_PATH or on PATH",
            toolchain.turned_down,
            driver_major != 0 && driver_major < cuda_major(kFirstToolkitWithCpp20)
                ? "update the NVIDIA driver to 525 or newer, which runs CUDA 12"
                : "install " + wanted + " toolkit that supports it, and set CUDA_HOME to its folder");
  }
  toolchain.toolkit = *toolkit;
  toolchain.architectures = code_for(target, *toolkit);
  choose_compiler(toolchain, compilers, [](const Compiler& compiler) -> std::string {
    if (compiler.command.size() > 1) return "nvcc takes one program as its host compiler, with no arguments";
    return survives_nvcc(compiler.command[0]) ? "" : kUnsafePath;
  });
  return toolchain;
}

bool survives_nvcc(std::string_view text) { return text.find_first_of("$`\"\n") == std::string_view::npos; }

}  // namespace opsmith
