#include "probe/msvc.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "probe/ordering.hpp"
#include "probe/paths.hpp"
#include "probe/vcvars.hpp"
#include "probe/windows_names.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Variables = std::map<std::string, std::string>;

// It takes seconds on a warm machine, and much longer on the first run after a start.
constexpr int kVcvarsPatienceFactor = 6;

Variables windows_variables() { return inherited_variables({"windows", ""}); }

std::optional<fs::path> find_vswhere(const Variables& inherited) {
  for (const char* variable : {"PROGRAMFILES(X86)", "PROGRAMFILES"}) {
    fs::path vswhere =
        path_from_utf8(value_of(inherited, variable)) / "Microsoft Visual Studio" / "Installer" / "vswhere.exe";
    if (vswhere.is_absolute() && is_file(vswhere)) return vswhere;
  }
  return find_program("vswhere.exe");
}

// In a developer prompt, the cl on PATH has its environment already.
bool is_set_up(const fs::path& cl, const Toolset& toolset, const Variables& inherited) {
  return same_file(find_program("cl.exe").value_or(fs::path()), cl) &&
         same_file(path_from_utf8(value_of(inherited, "VCTOOLSINSTALLDIR")), toolset.folder);
}

// The words and their order change with the language: "... Compiler Version 19.44.35207 for x64".
void read_banner(Compiler& compiler, const std::string& output) {
  // Korean puts the target in brackets. French has a no-break space, in UTF-8, Windows-1252 or code page 850.
  constexpr std::string_view kBetweenWords = " \t\r\n()\xc2\xa0\xff";
  std::string target;
  for (const std::string& word : split(output, kBetweenWords)) {
    const std::string name = upper_case(word);
    if (target.empty() && (name == "X64" || name == "X86" || name == "ARM64" || name == "ARM")) target = word;
    if (compiler.number != Version{} || std::count(word.begin(), word.end(), '.') < 2) continue;
    compiler.number = parse_version(word).value_or(Version{});
  }
  if (compiler.number == Version{} || target.empty()) throw Error("it does not answer as Microsoft's cl");
  compiler.family = "msvc";
  compiler.system = "windows";
  compiler.version = "MSVC " + name_of(compiler.number) + " for " + target;
  target = upper_case(target);
  compiler.processor = target == "X64" ? "x86_64" : target == "ARM64" ? "aarch64" : target == "X86" ? "x86" : "other";
}

// The library's own check reads: STL1002, "Unexpected compiler version, expected CUDA 12.4 or newer."
int oldest_cuda_in(const std::string& header) {
  constexpr std::string_view kLead = "expected CUDA ";
  const size_t at = header.find(kLead);
  if (at == std::string::npos) return 0;
  const Version version = parse_version(header.substr(at + kLead.size(), 5)).value_or(Version{});
  return 1000 * version.major + 10 * version.minor;
}

// `variables` are all that cl will have.
void read_libraries(Compiler& compiler, const Variables& variables) {
  const auto find = [&](const char* list, const char* name) {
    for (const std::string& folder : split(value_of(variables, list), ";")) {
      if (fs::path file = path_from_utf8(folder) / name; is_file(file)) return file;
    }
    return fs::path();
  };
  if (find("INCLUDE", "vcruntime.h").empty()) throw Error("it has no C++ standard headers: INCLUDE names none");
  if (find("INCLUDE", "corecrt.h").empty()) throw Error("it has no Windows SDK: corecrt.h is missing");
  if (find("LIB", "kernel32.lib").empty()) throw Error("it has no Windows SDK: kernel32.lib is missing");
  compiler.has_static_runtime = !find("LIB", "libcpmt.lib").empty();
  compiler.min_cuda = oldest_cuda_in(read_if_there(find("INCLUDE", "yvals_core.h")));
}

}  // namespace

bool runs_cl(const Command& command) {
  const std::string name = command.empty() ? "" : upper_case(file_name(path_from_utf8(command.back())));
  return name == "CL" || name == "CL.EXE";
}

std::vector<Compiler> find_msvc(const Platform& platform, std::chrono::milliseconds patience) {
  const std::optional<fs::path> vswhere = find_vswhere(windows_variables());
  if (!vswhere) return {};
  // "*" admits Build Tools. No component is required, since each toolset is one of its own.
  const Answer answer = ask_all(
      {{to_utf8(*vswhere), "-prerelease", "-products", "*", "-utf8", "-property", "installationPath"}}, patience)[0];
  if (!answer.failure.empty()) return {{.origin = to_utf8(*vswhere), .problem = "it " + answer.failure}};

  std::vector<fs::path> toolsets;
  for (const std::string& instance : split(answer.output, "\r\n")) {
    const std::vector<fs::path> found = list_folder(path_from_utf8(instance) / "VC" / "Tools" / "MSVC");
    toolsets.insert(toolsets.end(), found.begin(), found.end());
  }
  sort_stably(toolsets.begin(), toolsets.end(), [](const fs::path& one, const fs::path& other) {
    return parse_version(file_name(one)) > parse_version(file_name(other));
  });
  const std::string processor = platform.processor == "aarch64" ? "arm64" : "x64";
  std::vector<Compiler> compilers;
  for (const fs::path& toolset : toolsets) {
    const fs::path cl = toolset / "bin" / ("Host" + processor) / processor / "cl.exe";
    if (is_file(cl)) compilers.push_back({.origin = to_utf8(cl), .command = {to_utf8(cl)}});
  }
  return compilers;
}

void ask_msvc(Compiler& compiler, std::chrono::milliseconds patience) try {
  Variables variables = windows_variables();
  const fs::path cl = find_program(compiler.command.back()).value_or(fs::path());
  if (const auto toolset = toolset_of(cl); toolset && !is_set_up(cl, *toolset, variables)) {
    compiler.variables = run_vcvars(*toolset, variables, patience * kVcvarsPatienceFactor);
  }
  // With no argument, it prints its banner.
  const Answer answer = ask_all({compiler.command}, patience, {}, compiler.variables)[0];
  if (!answer.failure.empty()) throw Error("it " + answer.failure);
  read_banner(compiler, answer.output);
  for (const auto& [name, value] : compiler.variables) variables[name] = value;
  read_libraries(compiler, variables);
} catch (const Error& error) {
  compiler.problem = error.what();
}

}  // namespace opsmith
