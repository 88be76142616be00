#include "probe/tools.hpp"

#include <algorithm>
#include <utility>

#include "os/environment.hpp"
#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"
#include "probe/platform.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

constexpr std::chrono::seconds kPatience{30};

std::string ask(Command command, const char* question) {
  command.emplace_back(question);
  return output_of(command, kPatience);
}

std::string first_line(const std::string& text) { return text.substr(0, text.find_first_of("\r\n")); }

// A variable holds one path, perhaps with spaces in it, or several words.
Command command_from(const std::string& setting) {
  Command command = find_program(setting) ? Command{setting} : split(setting, " \t");
  const auto program = command.empty() ? std::nullopt : find_program(command[0]);
  if (!program) throw Error("no such program");
  command[0] = to_utf8(*program);
  return command;
}

Compiler probe_compiler(std::string origin, const std::string& setting) {
  Compiler compiler{.origin = std::move(origin)};
  try {
    compiler.command = command_from(setting);
    compiler.version = first_line(ask(compiler.command, "--version"));
    // The answer is the bare name when there is no such file.
    const fs::path archive = path_from_utf8(first_line(ask(compiler.command, "-print-file-name=libstdc++.a")));
    compiler.has_static_runtime = archive.is_absolute() && is_file(archive);
  } catch (const Error& error) {
    compiler.problem = error.what();
  }
  return compiler;
}

// Reads "Cuda compilation tools, release 12.8, V12.8.93".
int toolkit_version(const std::string& banner) {
  const auto words = split(banner, " ,.\r\n");
  const auto release = std::find(words.begin(), words.end(), "release");
  const auto major = words.end() - release > 2 ? parse_count(release[1]) : std::nullopt;
  const auto minor = major ? parse_count(release[2]) : std::nullopt;
  if (!major || !minor) throw Error("nvcc --version names no release");
  return 1000 * *major + 10 * *minor;
}

std::vector<int> toolkit_capabilities(const std::string& gpu_codes) {
  std::vector<int> capabilities;
  for (const std::string& word : split(gpu_codes, "_\r\n")) {
    if (const auto capability = parse_count(word)) capabilities.push_back(*capability);
  }
  std::sort(capabilities.begin(), capabilities.end());
  return capabilities;
}

// The layouts of NVIDIA's installer, of conda and PyPI, and of Debian.
fs::path find_static_runtime(const fs::path& root) {
  const std::string debian = "lib/" + host_platform().processor + "-linux-gnu";
  for (const char* folder : {"lib64", "lib", debian.c_str()}) {
    if (fs::path archive = root / folder / "libcudart_static.a"; is_file(archive)) return archive;
  }
  for (const fs::path& target : list_folder(root / "targets")) {
    if (fs::path archive = target / "lib" / "libcudart_static.a"; is_file(archive)) return archive;
  }
  return {};
}

Toolkit probe_toolkit(std::string origin, const fs::path& nvcc) {
  Toolkit toolkit{.origin = std::move(origin)};
  try {
    if (!is_file(nvcc)) throw Error("there is no " + to_utf8(nvcc));
    // nvcc looks for its parts beside the name that it was started by, so a link to it does not work.
    toolkit.nvcc = fs::canonical(nvcc);
    toolkit.version = toolkit_version(ask({to_utf8(toolkit.nvcc)}, "--version"));
    toolkit.capabilities = toolkit_capabilities(ask({to_utf8(toolkit.nvcc)}, "--list-gpu-code"));
    toolkit.static_runtime = find_static_runtime(toolkit.nvcc.parent_path().parent_path());
  } catch (const Error& error) {
    toolkit.problem = error.what();
  }
  return toolkit;
}

bool same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored);
}

std::vector<Compiler> probe_compilers() {
  std::vector<Compiler> compilers;
  for (const char* variable : {"CUDAHOSTCXX", "CXX"}) {
    const std::string setting = environment_variable(variable);
    if (setting.empty()) continue;
    compilers.emplace_back(probe_compiler(variable + ("=" + setting), setting)).variable = variable;
  }
  for (const char* name : {"g++", "c++", "clang++"}) {
    const auto program = find_program(name);
    const auto is_known = [&](const Compiler& known) {
      return known.problem.empty() && known.command.size() == 1 &&
             same_file(path_from_utf8(known.command[0]), *program);
    };
    if (program && std::none_of(compilers.begin(), compilers.end(), is_known)) {
      compilers.push_back(probe_compiler(to_utf8(*program), to_utf8(*program)));
    }
  }
  return compilers;
}

std::vector<Toolkit> probe_toolkits() {
  std::vector<Toolkit> toolkits;
  const auto add = [&](const std::string& origin, const fs::path& nvcc) {
    const auto is_known = [&](const Toolkit& known) { return same_file(known.nvcc, nvcc); };
    if (std::none_of(toolkits.begin(), toolkits.end(), is_known)) toolkits.push_back(probe_toolkit(origin, nvcc));
  };
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    const std::string root = environment_variable(variable);
    if (!root.empty()) add(variable + ("=" + root), path_from_utf8(root) / "bin" / "nvcc");
  }
  for (const char* name : {"nvcc", "/usr/local/cuda/bin/nvcc"}) {
    if (const auto nvcc = find_program(name)) add(to_utf8(*nvcc), *nvcc);
  }
  return toolkits;
}

}  // namespace

Tools probe_tools(Search search, const std::vector<fs::path>& /*site_folders*/) {
  return {probe_compilers(), search == Search::kCompilers ? std::vector<Toolkit>() : probe_toolkits()};
}

}  // namespace opsmith
