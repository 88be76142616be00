#include "resolve/extension.hpp"

#include <algorithm>

#include "probe/ordering.hpp"

namespace opsmith {
namespace {

// The first that parse torch's headers.
int oldest_compiler(const std::string& family, const TorchNeeds& torch) {
  if (torch.rules.standard >= 20) return 11;
  return family == "gcc" && parse_version(torch.version) >= Version{2, 2, 2} ? 9 : 7;
}

// torch picks its table by how CXX starts, so a path to clang is held to gcc's bounds.
int first_refused(const Compiler& compiler, const Toolkit& toolkit, const TorchRules& rules) {
  const auto& bounds = compiler.origin.starts_with("CXX=clang") ? rules.clang_below : rules.gcc_below;
  const auto found = bounds.find(cuda_version_name(toolkit.version));
  return found == bounds.end() ? 0 : found->second;
}

// torch has no upper bounds of its own there.
std::string torch_objection_on_windows(const Compiler& compiler, const TorchNeeds& torch) {
  if (compiler.family != "msvc") return "torch for Windows takes only MSVC's cl";
  if (torch.rules.standard < 20 || has_cpp20(compiler)) return {};
  return short_name(compiler) + " has no C++20, which torch needs";
}

std::string torch_objection_to(const Toolkit& toolkit, const TorchNeeds& torch) {
  if (torch.cuda == 0) return {};
  if (cuda_major(toolkit.version) != cuda_major(torch.cuda)) {
    return "it is CUDA " + cuda_version_name(toolkit.version) + ", but torch " + torch.version + " needs " +
           std::to_string(cuda_major(torch.cuda)) + ".x";
  }
  return torch.rules.standard >= 20 && cuda_major(toolkit.version) < 12 ? "it has no C++20, which torch needs" : "";
}

// CUDA 13 is the first with a compiler on PyPI, and 12 the first on conda-forge.
std::string install_toolkit_for(const TorchNeeds& torch) {
  const std::string release = cuda_version_name(torch.cuda);
  if (cuda_major(torch.cuda) >= 13) return "pip install \"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==" + release + ".*\"";
  if (cuda_major(torch.cuda) == 12) return "conda install -c conda-forge cuda-nvcc cuda-version=" + release;
  return "install CUDA " + release + " from NVIDIA, or a torch that was built for the toolkit that you have";
}

// Empty where the general fix is right.
std::string remedy_for_torch(const Tools& tools, const Needs& needs, const TorchNeeds& torch) {
  if (!needs.cuda || torch.cuda == 0) return {};
  if (!needs.target.gpus.empty() && cuda_major(torch.cuda) > cuda_major(needs.target.driver_version)) {
    return "update the NVIDIA driver, or install a torch that was built for CUDA " +
           std::to_string(cuda_major(needs.target.driver_version)) + ".x";
  }
  const auto is_whole = [](const Toolkit& toolkit) { return toolkit.problem.empty(); };
  if (std::none_of(tools.toolkits.begin(), tools.toolkits.end(), is_whole)) return install_toolkit_for(torch);
  if (std::none_of(tools.toolkits.begin(), tools.toolkits.end(),
                   [&](const Toolkit& toolkit) { return objection_to(toolkit, needs).empty(); })) {
    return "name an architecture that CUDA " + cuda_version_name(torch.cuda) +
           " has, or install a torch and a toolkit of a CUDA release that has " + describe(needs.target);
  }
  return {};
}

}  // namespace

TorchNeeds needs_of(const std::optional<Torch>& torch, const TorchRules& rules) {
  if (!torch || torch->version.empty()) return {};
  const Version cuda = parse_version(torch->cuda).value_or(Version());
  return {torch->version, 1000 * cuda.major + 10 * cuda.minor, rules};
}

std::string torch_objection_to(const Compiler& compiler, const Toolkit& toolkit, const TorchNeeds& torch) {
  if (torch.version.empty()) return {};
  if (compiler.system == "windows") return torch_objection_on_windows(compiler, torch);
  if (compiler.family.empty()) return {};
  const std::string takes = "torch " + torch.version + " takes " + compiler.family;
  if (const int oldest = oldest_compiler(compiler.family, torch); compiler.number.major < oldest) {
    return takes + " from " + std::to_string(oldest) + ", not " + short_name(compiler);
  }
  const int refused = torch.cuda == 0 ? 0 : first_refused(compiler, toolkit, torch.rules);
  if (refused == 0 || compiler.number.major < refused) return {};
  return takes + " up to " + std::to_string(refused - 1) + " with " + short_name(toolkit) + ", not " +
         short_name(compiler);
}

Toolchain resolve_extension(Tools tools, const Needs& needs, const TorchNeeds& torch, const Trial& trial) {
  for (Toolkit& toolkit : tools.toolkits) {
    if (toolkit.problem.empty()) toolkit.problem = torch_objection_to(toolkit, torch);
    // So that the general fix names a compiler that torch takes too.
    const int refused = torch.cuda == 0 ? 0 : first_refused({}, toolkit, torch.rules);
    if (refused != 0 && refused <= toolkit.max_gcc) toolkit.max_gcc = refused - 1;
  }
  const auto rank = [&](const Toolkit& toolkit) { return toolkit.variable.empty() && toolkit.version != torch.cuda; };
  sort_stably(tools.toolkits.begin(), tools.toolkits.end(),
              [&](const Toolkit& one, const Toolkit& other) { return rank(one) < rank(other); });
  try {
    return resolve(tools, needs, [&](const Toolchain& toolchain) {
      const std::string objection = torch_objection_to(toolchain.compiler, toolchain.toolkit, torch);
      return objection.empty() ? trial(toolchain) : objection;
    });
  } catch (const NoToolchain& refusal) {
    const std::string fix = remedy_for_torch(tools, needs, torch);
    if (fix.empty()) throw;
    const std::string message = refusal.what();
    throw NoToolchain(message.substr(0, message.rfind("\n  fix: ")) + "\n  fix: " + fix);
  }
}

}  // namespace opsmith
