#include "probe/toolkit_places.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/library.hpp"
#include "os/user_path.hpp"
#include "probe/paths.hpp"
#include "probe/windows_names.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// nvcc looks for its parts beside the name that it was started by, so a link to it does not work. A link to ccache
// works only as a link.
fs::path runnable(const fs::path& nvcc) {
  const fs::path real = real_path(nvcc);
  return file_name(real).starts_with("nvcc") ? real : real_path(nvcc.parent_path()) / nvcc.filename();
}

std::string why_no_nvcc(const std::string& setting, const Platform& platform) {
  const fs::path folder = path_from_utf8(expand_home(setting));
  if (is_file(folder)) return "it is a file, not a toolkit's folder";
  if (!is_folder(folder)) {
    if (setting.find(list_separator(platform)) != std::string::npos) return "it is a list, but must be one folder";
    if (setting.find_first_of("\"'") != std::string::npos) return "there is no such folder: the quotes are part of it";
    return "there is no such folder";
  }
  const bool has_runtime = is_file(folder / "include" / "cuda_runtime.h");
  const fs::path nvcc = folder / "bin" / program_name("nvcc", platform);
  return "there is no " + to_utf8(nvcc) + (has_runtime ? ": it has CUDA's runtime only" : "");
}

// People also set the variables to the bin folder, or to nvcc itself.
Toolkit named_by(const std::string& variable, const std::string& setting, const Platform& platform) {
  Toolkit toolkit{.origin = variable + "=" + setting, .variable = variable};
  const fs::path path = real_path(path_in_variable(variable, setting));
  const std::string name = program_name("nvcc", platform);
  for (const fs::path& nvcc : {path / "bin" / name, path / name, path / "Library" / "bin" / name, path}) {
    if (upper_case(file_name(nvcc)) != upper_case(name) || !is_file(nvcc)) continue;
    toolkit.nvcc = runnable(nvcc);
    return toolkit;
  }
  toolkit.problem = why_no_nvcc(setting, platform);
  return toolkit;
}

// The program lies in opsmith/bin, and the bridge in opsmith.
fs::path own_site_folder() {
  const fs::path folder = own_binary().parent_path();
  return (file_name(folder) == "bin" ? folder.parent_path() : folder).parent_path();
}

std::vector<fs::path> environment_roots(std::vector<fs::path> site_folders, const Platform& platform) {
  const bool on_windows = platform.system == "windows";
  site_folders.push_back(own_site_folder());
  if (const std::string venv = environment_variable("VIRTUAL_ENV"); !venv.empty()) {
    if (on_windows) site_folders.push_back(path_from_utf8(venv) / "Lib" / "site-packages");
    for (const fs::path& python : list_folder(path_from_utf8(venv) / "lib")) {
      site_folders.push_back(python / "site-packages");
    }
  }
  std::vector<fs::path> roots;
  const auto add_conda = [&](const fs::path& prefix) {
    if (on_windows) roots.push_back(prefix / "Library");
    roots.push_back(prefix);
  };
  for (const fs::path& site : site_folders) {
    for (const fs::path& folder : list_folder(site / "nvidia")) {
      const std::string name = file_name(folder);
      if (name.starts_with("cu") && parse_count(name.substr(2))) roots.push_back(folder);
    }
    // <prefix>/lib/python3.12/site-packages, or <prefix>\Lib\site-packages
    const fs::path above = real_path(site).parent_path().parent_path();
    const fs::path prefix = on_windows ? above : above.parent_path();
    if (is_folder(prefix / "conda-meta")) add_conda(prefix);
  }
  if (const std::string prefix = environment_variable("CONDA_PREFIX"); !prefix.empty()) {
    add_conda(path_from_utf8(prefix));
  }
  return roots;
}

// NVIDIA's installer sets a variable such as CUDA_PATH_V12_8 for each release.
std::vector<fs::path> windows_roots(const std::map<std::string, std::string>& variables) {
  std::vector<fs::path> roots;
  for (const auto& [name, value] : variables) {
    if (name.starts_with("CUDA_PATH_V")) roots.push_back(path_from_utf8(value));
  }
  const fs::path programs = path_from_utf8(value_of(variables, "PROGRAMFILES"));
  for (const fs::path& root : list_folder(programs / "NVIDIA GPU Computing Toolkit" / "CUDA")) roots.push_back(root);
  std::erase_if(roots, [](const fs::path& root) { return !root.is_absolute(); });
  return roots;
}

std::vector<fs::path> system_roots(const Platform& platform) {
  if (platform.system == "windows") return windows_roots(inherited_variables(platform));
  std::vector<fs::path> roots;
  for (const char* parent : {"/usr/local", "/opt"}) {
    for (const fs::path& folder : list_folder(parent)) {
      if (file_name(folder).starts_with("cuda")) roots.push_back(folder);
    }
  }
  roots.emplace_back("/usr/lib/nvidia-cuda-toolkit");
  return roots;
}

}  // namespace

std::vector<FoundToolkit> find_toolkits(const std::vector<fs::path>& site_folders,
                                        const std::vector<std::string>& more_variables, const Platform& platform) {
  std::vector<FoundToolkit> found;
  const auto add = [&](Place place, const Toolkit& toolkit) {
    const auto is_it = [&](const FoundToolkit& known) {
      if (platform.system != "windows") return known.toolkit.nvcc == toolkit.nvcc;
      return upper_case(to_utf8(known.toolkit.nvcc)) == upper_case(to_utf8(toolkit.nvcc));
    };
    if (toolkit.nvcc.empty() || std::none_of(found.begin(), found.end(), is_it)) found.push_back({place, toolkit});
  };
  const auto look_in = [&](Place place, const fs::path& bin) {
    const fs::path nvcc = bin / program_name("nvcc", platform);
    if (is_file(nvcc)) add(place, {.origin = to_utf8(nvcc), .nvcc = runnable(nvcc)});
  };
  std::vector<std::string> variables = {"CUDA_HOME", "CUDA_PATH"};
  variables.insert(variables.end(), more_variables.begin(), more_variables.end());
  for (const std::string& variable : variables) {
    const std::string setting = environment_variable(variable.c_str());
    if (!setting.empty()) add(Place::kVariable, named_by(variable, setting, platform));
  }
  for (const fs::path& folder : search_path()) look_in(Place::kPath, folder);
  for (const fs::path& root : environment_roots(site_folders, platform)) look_in(Place::kEnvironment, root / "bin");
  for (const fs::path& root : system_roots(platform)) look_in(Place::kSystem, root / "bin");
  return found;
}

}  // namespace opsmith
