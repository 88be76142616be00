#include "resolve/objections.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "resolve/toolkit_code.hpp"

namespace opsmith {
namespace {

constexpr int kFirstToolkitWithCpp20 = 12000;
// Of gcc and of clang alike. What the first few after it lack is left to the trial compile.
constexpr int kFirstCompilerWithCpp20 = 10;
constexpr int kFirstMsvcWithCpp20 = 1929;
constexpr const char* kUnsafePath = "nvcc would hand the $, ` or quote in its path to a shell";

bool is_toolkit_library(const std::string& name) {
  constexpr std::string_view kStems[] = {"cublas",   "cufft", "curand",    "cusolver",
                                         "cusparse", "nvrtc", "nvJitLink", "npp"};
  // A static or a differently packaged one is left to the linker.
  if (name.find_first_of("_./") != std::string::npos || name == "cusparseLt") return false;
  return std::any_of(std::begin(kStems), std::end(kStems),
                     [&](std::string_view stem) { return name.starts_with(stem); });
}

int msc_ver(const Compiler& compiler) { return 100 * compiler.number.major + compiler.number.minor; }

std::string objection_to_msvc(const Toolkit& toolkit, const Compiler& host, const Needs& needs) {
  const auto takes = [&](const std::string& bound) {
    return short_name(toolkit) + " takes " + bound + ", not " + short_name(host);
  };
  if (needs.any_host_compiler) return {};
  if (toolkit.max_msvc != 0 && msc_ver(host) > toolkit.max_msvc) return takes("up to " + msvc_name(toolkit.max_msvc));
  if (msc_ver(host) < toolkit.min_msvc) return takes(msvc_name(toolkit.min_msvc) + " or newer");
  if (toolkit.version >= host.min_cuda) return {};
  return "the library of " + short_name(host) + " takes CUDA from " + cuda_version_name(host.min_cuda) + ", not " +
         short_name(toolkit) + " (STL1002)";
}

}  // namespace

bool has_cpp20(const Compiler& compiler) {
  if (compiler.family == "msvc") return msc_ver(compiler) >= kFirstMsvcWithCpp20;
  return compiler.family.empty() || compiler.number.major >= kFirstCompilerWithCpp20;
}

std::string objection_to(const Compiler& compiler, const Needs& needs) {
  if (!compiler.problem.empty()) return compiler.problem;
  if (!compiler.system.empty() && compiler.system != needs.platform.system) {
    return "it makes code for " + compiler.system + ", not for " + needs.platform.system;
  }
  if (!compiler.processor.empty() && compiler.processor != needs.platform.processor) {
    return "it makes code for " + compiler.processor + ", not for " + needs.platform.processor;
  }
  if (needs.is_op && !has_cpp20(compiler)) {
    return short_name(compiler) + " has no C++20";
  }
  if (!needs.cuda) return {};
  if (needs.platform.system == "windows" && compiler.family != "msvc") return "nvcc for Windows takes only MSVC's cl";
  if (compiler.command.size() != 1) return "nvcc takes one program as its host compiler, with no arguments";
  return survives_nvcc(compiler.command[0]) ? "" : kUnsafePath;
}

std::string objection_to(const Toolkit& toolkit, const Needs& needs) {
  if (!toolkit.problem.empty()) return toolkit.problem;
  if (needs.is_op && toolkit.version < kFirstToolkitWithCpp20) {
    return short_name(toolkit) + " has no C++20, which came with 12.0";
  }
  const bool for_windows = needs.platform.system == "windows";
  if (needs.is_op && toolkit.static_runtime.empty()) {
    return for_windows ? "it has no cudart_static.lib" : "it has no libcudart_static.a";
  }
  if (!survives_nvcc(to_utf8(toolkit.nvcc))) return kUnsafePath;
  if (std::string objection = code_for(needs.target, toolkit).objection; !objection.empty()) return objection;
  const std::string library = missing_library(toolkit, needs);
  if (library.empty()) return {};
  return "it has no " + (for_windows ? library + ".lib" : "lib" + library);
}

std::string objection_to(const Toolkit& toolkit, const Compiler& host, const Needs& needs) {
  if (host.family == "msvc") return objection_to_msvc(toolkit, host, needs);
  const int newest = host.family == "gcc" ? toolkit.max_gcc : host.family == "clang" ? toolkit.max_clang : 0;
  if (newest == 0 || host.number.major <= newest || needs.any_host_compiler) return {};
  return short_name(toolkit) + " takes " + host.family + " up to " + std::to_string(newest) + ", not " +
         short_name(host);
}

std::string missing_library(const Toolkit& toolkit, const Needs& needs) {
  for (const std::string& name : needs.libraries) {
    if (is_toolkit_library(name) && !toolkit.libraries.contains(name)) return name;
  }
  return {};
}

bool allows_any_host_compiler(std::string_view nvcc_flags) {
  return nvcc_flags.find("-allow-unsupported-compiler") != std::string_view::npos;
}

std::string short_name(const Compiler& compiler) {
  if (compiler.family.empty()) return compiler.version;
  return compiler.family + " " + std::to_string(compiler.number.major) + "." + std::to_string(compiler.number.minor);
}

std::string short_name(const Toolkit& toolkit) { return "nvcc " + cuda_version_name(toolkit.version); }

std::string msvc_name(int version) {
  return "msvc " + std::to_string(version / 100) + "." + std::to_string(version % 100);
}

bool survives_nvcc(std::string_view text) { return text.find_first_of("$`\"\n") == std::string_view::npos; }

}  // namespace opsmith
