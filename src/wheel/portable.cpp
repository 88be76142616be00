#include "wheel/portable.hpp"

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <string_view>

#include "base/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

// For __FILE__, __DATE__ and __TIME__. Of the folders that hold a file, the compiler takes the last one named.
Strings fixed_macros(const Plan& plan, const Blueprint& blueprint) {
  Strings folders = {to_utf8(plan.scratch)};
  for (const fs::path& folder : blueprint.include_path) folders.push_back(to_utf8(folder));
  std::sort(folders.begin(), folders.end());
  Strings options = {"-Wno-builtin-macro-redefined",
                     "-U__DATE__",
                     "-D__DATE__=\"Jan  1 1980\"",
                     "-U__TIME__",
                     "-D__TIME__=\"00:00:00\"",
                     "-U__TIMESTAMP__",
                     "-D__TIMESTAMP__=\"Tue Jan  1 00:00:00 1980\""};
  for (const std::string& folder : folders) options.push_back("-ffile-prefix-map=" + folder + "=.");
  return options;
}

// nvcc names what a source keeps private after a hash of the source's path and one of its first public symbol. With no
// such symbol it takes the time and its process id.
void fix_private_names(Plan& plan) {
  for (GeneratedFile& file : plan.files) {
    if (file.path.extension() == ".cu") file.content += "int " + to_utf8(file.path.stem()) + " = 0;\n";
  }
  for (Step& step : plan.compiles) {
    step.command.insert(step.command.end(),
                        {"-Xcudafe=--orig_src_path_name=op.cu", "-Xcicc=--orig_src_path_name=op.cu"});
  }
}

// The folder under nvidia/ of CUDA 12's package on PyPI.
std::string package_of(const fs::path& library) {
  const std::string file = to_utf8(library.filename());
  constexpr std::pair<std::string_view, const char*> kFamilies[] = {
      {"libcublas", "cublas"}, {"libcudart", "cuda_runtime"}, {"libcufft", "cufft"},     {"libcupti", "cuda_cupti"},
      {"libnpp", "npp"},       {"libnvJitLink", "nvjitlink"}, {"libnvrtc", "cuda_nvrtc"}};
  for (const auto& [prefix, package] : kFamilies) {
    if (file.starts_with(prefix)) return package;
  }
  return file.substr(3, file.find('.') - 3);
}

// The library will lie in <site>/opsmith_ops/<op>/cuda, and conda's site folder is
// <prefix>/lib/python3.N/site-packages.
void relocate_toolkit(Plan& plan, const Toolkit& toolkit) {
  const std::string site = "$ORIGIN/../../..";
  Command& link = plan.link.command;
  for (const fs::path& library : plan.dependencies.toolkit) {
    const Strings folders = {site + "/nvidia/cu" + std::to_string(cuda_major(toolkit.version)) + "/lib",
                             site + "/nvidia/" + package_of(library) + "/lib", site + "/../.."};
    const auto folder = std::find(link.begin(), link.end(), to_utf8(library.parent_path()));
    if (folder == link.end()) continue;
    *folder = join(folders, ":");
    // The linker itself still has to find what that library needs.
    link.insert(link.end(), {"-Xlinker", "-rpath-link=" + to_utf8(library.parent_path())});
  }
}

}  // namespace

Plan portable(Plan plan, const Blueprint& blueprint, const Toolchain& toolchain) {
  const bool cuda = blueprint.backend == Backend::kCuda;
  if (cuda) fix_private_names(plan);
  if (toolchain.compiler.family == "msvc") return plan;  // it links with /Brepro as it is

  Strings options = fixed_macros(plan, blueprint);
  if (cuda) {
    std::ostringstream text;
    for (const std::string& option : options) text << std::quoted(option) << '\n';
    plan.files.push_back({plan.scratch / "portable.rsp", text.str()});
    options = {"-Xcompiler=@" + to_utf8(plan.files.back().path)};
  }
  for (Step& step : plan.compiles) step.command.insert(step.command.end(), options.begin(), options.end());
  // The symbol table names nvcc's temporary files.
  plan.link.command.emplace_back("-s");
  relocate_toolkit(plan, toolchain.toolkit);
  return plan;
}

}  // namespace opsmith
