#include "probe/toolkit_places.hpp"

#include <algorithm>

#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/library.hpp"
#include "probe/paths.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// nvcc looks for its parts beside the name that it was started by, so a link to it does not work. A link to ccache
// works only as a link.
fs::path runnable(const fs::path& nvcc) {
  const fs::path real = real_path(nvcc);
  return file_name(real).starts_with("nvcc") ? real : real_path(nvcc.parent_path()) / nvcc.filename();
}

std::string why_no_nvcc(const std::string& setting) {
  const fs::path folder = path_from_utf8(setting);
  if (is_file(folder)) return "it is a file, not a toolkit's folder";
  if (!is_folder(folder)) {
    if (setting.find(':') != std::string::npos) return "it is a list, but must be one folder";
    if (setting.find_first_of("\"'") != std::string::npos) return "there is no such folder: the quotes are part of it";
    return "there is no such folder";
  }
  const bool has_runtime = is_file(folder / "include" / "cuda_runtime.h");
  return "there is no " + to_utf8(folder / "bin" / "nvcc") + (has_runtime ? ": it has CUDA's runtime only" : "");
}

// People also set the variables to the bin folder, or to nvcc itself.
Toolkit named_by(const std::string& variable, const std::string& setting) {
  Toolkit toolkit{.origin = variable + "=" + setting, .variable = variable};
  const fs::path path = real_path(path_from_utf8(setting));
  for (const fs::path& nvcc : {path / "bin" / "nvcc", path / "nvcc", path}) {
    if (file_name(nvcc) != "nvcc" || !is_file(nvcc)) continue;
    toolkit.nvcc = runnable(nvcc);
    return toolkit;
  }
  toolkit.problem = why_no_nvcc(setting);
  return toolkit;
}

// The program lies in opsmith/bin, and the bridge in opsmith.
fs::path own_site_folder() {
  const fs::path folder = own_binary().parent_path();
  return (file_name(folder) == "bin" ? folder.parent_path() : folder).parent_path();
}

std::vector<fs::path> environment_roots(std::vector<fs::path> site_folders) {
  site_folders.push_back(own_site_folder());
  if (const std::string venv = environment_variable("VIRTUAL_ENV"); !venv.empty()) {
    for (const fs::path& python : list_folder(path_from_utf8(venv) / "lib")) {
      site_folders.push_back(python / "site-packages");
    }
  }
  std::vector<fs::path> roots;
  for (const fs::path& site : site_folders) {
    for (const fs::path& folder : list_folder(site / "nvidia")) {
      const std::string name = file_name(folder);
      if (name.starts_with("cu") && parse_count(name.substr(2))) roots.push_back(folder);
    }
    // <prefix>/lib/python3.12/site-packages
    const fs::path prefix = real_path(site).parent_path().parent_path().parent_path();
    if (is_folder(prefix / "conda-meta")) roots.push_back(prefix);
  }
  if (const std::string prefix = environment_variable("CONDA_PREFIX"); !prefix.empty()) {
    roots.push_back(path_from_utf8(prefix));
  }
  return roots;
}

std::vector<fs::path> system_roots() {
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
                                        const std::vector<std::string>& more_variables) {
  std::vector<FoundToolkit> found;
  const auto add = [&](Place place, const Toolkit& toolkit) {
    const auto is_it = [&](const FoundToolkit& known) { return known.toolkit.nvcc == toolkit.nvcc; };
    if (toolkit.nvcc.empty() || std::none_of(found.begin(), found.end(), is_it)) found.push_back({place, toolkit});
  };
  const auto look_in = [&](Place place, const fs::path& bin) {
    const fs::path nvcc = bin / "nvcc";
    if (is_file(nvcc)) add(place, {.origin = to_utf8(nvcc), .nvcc = runnable(nvcc)});
  };
  std::vector<std::string> variables = {"CUDA_HOME", "CUDA_PATH"};
  variables.insert(variables.end(), more_variables.begin(), more_variables.end());
  for (const std::string& variable : variables) {
    const std::string setting = environment_variable(variable.c_str());
    if (!setting.empty()) add(Place::kVariable, named_by(variable, setting));
  }
  for (const fs::path& folder : search_path()) look_in(Place::kPath, folder);
  for (const fs::path& root : environment_roots(site_folders)) look_in(Place::kEnvironment, root / "bin");
  for (const fs::path& root : system_roots()) look_in(Place::kSystem, root / "bin");
  return found;
}

}  // namespace opsmith
