#include "probe/toolkit_files.hpp"

#include <algorithm>

#include "os/environment.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "probe/driver.hpp"
#include "probe/paths.hpp"
#include "probe/windows_names.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Folders = std::vector<fs::path>;

struct Layout {
  Folders programs;
  Folders headers;
  Folders libraries;
};

std::string setting_of(const std::string& dry_run, const std::string& name) {
  return field_of(dry_run, "#$ " + name).value_or("");
}

// Reads `"-L/a b/lib" -L/c`.
Folders folders_after(const std::string& option, const std::string& words) {
  Folders folders;
  for (size_t at = words.find_first_not_of(' '); at != std::string::npos;) {
    const bool quoted = words[at] == '"';
    const size_t begin = quoted ? at + 1 : at;
    const size_t end = std::min(words.find(quoted ? '"' : ' ', begin), words.size());
    const std::string word = words.substr(begin, end - begin);
    if (word.starts_with(option)) folders.push_back(path_from_utf8(word.substr(option.size())));
    at = words.find_first_not_of(' ', end + 1);
  }
  return folders;
}

std::string kind_of(const fs::path& root) {
  if (file_name(root) == "nvidia-cuda-toolkit") return "debian";
  if (file_name(root.parent_path()) == "nvidia" && parse_count(file_name(root).erase(0, 2))) return "pypi";
  const fs::path prefix = file_name(root) == "Library" ? root.parent_path() : root;
  return is_folder(prefix / "conda-meta") ? "conda" : "installer";
}

// The folders that nvcc names come first. They are not enough: Debian's leaves /usr to the host compiler, and the first
// of PyPI's name a lib64 that they lack.
Layout layout_of(const fs::path& root, const std::string& kind, const std::string& dry_run) {
  Layout layout{.programs = {root / "bin", root / "nvvm" / "bin"},
                .headers = folders_after("-I", setting_of(dry_run, "INCLUDES")),
                .libraries = folders_after("-L", setting_of(dry_run, "LIBRARIES"))};
  std::erase_if(layout.libraries, [](const fs::path& folder) { return file_name(folder) == "stubs"; });
  // A part that only the user's PATH has belongs to another toolkit.
  const Folders inherited = search_path();
  for (const std::string& folder : split(setting_of(dry_run, "CICC_PATH") + ":" + setting_of(dry_run, "PATH"), ":")) {
    if (std::count(inherited.begin(), inherited.end(), folder) == 0) layout.programs.push_back(path_from_utf8(folder));
  }

  const std::string processor = host_platform().processor;
  Folders tops = {root / "targets" / (processor + "-linux"), root};
  if (processor == "aarch64") tops.insert(tops.begin(), root / "targets" / "sbsa-linux");
  if (kind == "debian") tops = {root.parent_path().parent_path()};
  const bool names_headers = !layout.headers.empty();
  for (const fs::path& top : tops) {
    layout.programs.push_back(top / "bin");
    if (!names_headers) layout.headers.push_back(top / "include");
    layout.libraries.insert(layout.libraries.end(),
                            {top / "lib64", top / "lib", top / "lib" / (processor + "-linux-gnu")});
  }
  return layout;
}

// conda's CUDA 12 keeps its import libraries in lib itself.
Layout windows_layout(const fs::path& root, const Platform& platform) {
  return {.programs = {root / "bin", root / "nvvm" / "bin"},
          .headers = {root / "include"},
          .libraries = {root / "lib" / (platform.processor == "aarch64" ? "arm64" : "x64"), root / "lib"}};
}

// Empty if none has it.
fs::path find_in(const Folders& folders, const std::string& name) {
  for (const fs::path& folder : folders) {
    if (is_file(folder / name)) return real_path(folder) / name;
  }
  return {};
}

// Debian's and conda's share their folders with the rest of the system.
bool is_nvidias(const std::string& library) {
  const auto families = {"cublas",    "cudart",     "cudnn",    "cufft",    "cufile", "cupti",
                         "curand",    "cusolver",   "cusparse", "cutensor", "nccl",   "npp",
                         "nvJitLink", "nvToolsExt", "nvblas",   "nvfatbin", "nvjpeg", "nvrtc"};
  return std::any_of(families.begin(), families.end(), [&](const char* family) { return library.starts_with(family); });
}

std::map<std::string, fs::path> shared_libraries(const Folders& folders, const std::string& kind) {
  std::map<std::string, fs::path> libraries;
  Folders listed;
  for (const fs::path& named : folders) {
    const fs::path folder = real_path(named);
    if (std::count(listed.begin(), listed.end(), folder) > 0) continue;
    listed.push_back(folder);
    // The files are sorted, so libcurand.so comes first, then libcurand.so.10, which is the name to load it by.
    for (const fs::path& file : list_folder(folder)) {
      const std::string name = file_name(file);
      const size_t suffix = (name + ".").find(".so.");
      if (!name.starts_with("lib") || suffix == std::string::npos) continue;
      const std::string library = name.substr(3, suffix - 3);
      if (((kind == "debian" || kind == "conda") && !is_nvidias(library)) || !is_file(file)) continue;
      fs::path& best = libraries[library];
      if (best.empty() || best == folder / ("lib" + library + ".so")) best = file;
    }
  }
  return libraries;
}

// A DLL is linked through its import library.
std::map<std::string, fs::path> import_libraries(const Folders& folders, const std::string& kind) {
  std::map<std::string, fs::path> libraries;
  for (const fs::path& folder : folders) {
    for (const fs::path& file : list_folder(folder)) {
      const std::string library = to_utf8(file.stem());
      if (file.extension() != ".lib" || library.ends_with("_static")) continue;
      if (kind != "conda" || is_nvidias(library)) libraries.emplace(library, file);
    }
  }
  return libraries;
}

// The number in the last `comparison` before `complaint`, or 0. The header has such lines for other compilers too.
int limit_before(const std::string& header, const std::string& complaint, const std::string& comparison) {
  const size_t error = header.find(complaint);
  const size_t at = error == std::string::npos ? error : header.rfind(comparison, error);
  if (at == std::string::npos) return 0;
  return parse_version(first_line_of(header.substr(at + comparison.size(), 8))).value_or(Version{}).major;
}

void read_compiler_limits(Toolkit& toolkit, const std::string& host_config) {
  toolkit.max_gcc = limit_before(host_config, "#error -- unsupported GNU version", "#if __GNUC__ >");
  const int too_new = limit_before(host_config, "#error -- unsupported clang version", "(__clang_major__ >=");
  toolkit.max_clang = std::max(too_new - 1, 0);
  const std::string complaint = "#error -- unsupported Microsoft Visual Studio version";
  toolkit.min_msvc = limit_before(host_config, complaint, "#if _MSC_VER <");
  toolkit.max_msvc = std::max(limit_before(host_config, complaint, "|| _MSC_VER >=") - 1, 0);
}

// nvcc's wheel does not pin the versions of its parts. The libraries are left to the trial: CUDA 13.5 has CCCL 13.3.
std::string mixed_wheels(const fs::path& site_folder, int version) {
  const Folders installed = list_folder(site_folder);
  std::vector<std::string> strays;
  for (const std::string wheel : {"nvidia-nvvm", "nvidia-cuda-crt"}) {
    const std::string prefix = join(split(wheel, "-"), "_") + "-";
    for (const fs::path& folder : installed) {
      const std::string name = to_utf8(folder.stem());
      if (folder.extension() != ".dist-info" || !name.starts_with(prefix)) continue;
      const std::string number = name.substr(prefix.size());
      if (!number.starts_with(cuda_version_name(version) + ".")) strays.push_back(wheel + " " + number);
    }
  }
  if (strays.empty()) return {};
  return "its wheels are of mixed versions: nvcc " + cuda_version_name(version) + " with " + join(strays, " and ");
}

std::string missing_parts(const Layout& layout, const std::string& kind, const Platform& platform) {
  std::vector<std::string> missing;
  const auto need = [&](const Folders& folders, const std::string& part, const std::string& wheel) {
    if (find_in(folders, part).empty()) missing.push_back(kind == "pypi" ? part + " (from " + wheel + ")" : part);
  };
  need(layout.programs, program_name("cicc", platform), "nvidia-nvvm");
  need(layout.programs, program_name("ptxas", platform), "nvidia-cuda-nvcc");
  need(layout.headers, "cuda_runtime.h", "nvidia-cuda-runtime");
  need(layout.headers, "crt/host_config.h", "nvidia-cuda-crt");
  return missing.empty() ? "" : "it has no " + join(missing, " and no ");
}

}  // namespace

void read_toolkit_files(Toolkit& toolkit, const std::string& dry_run, const Platform& platform) {
  if (const fs::path bin = path_from_utf8(setting_of(dry_run, "_HERE_")); bin.is_absolute() && is_file(bin / "nvcc")) {
    toolkit.nvcc = real_path(bin / "nvcc");
  }
  fs::path root = toolkit.nvcc.parent_path().parent_path();
  if (const fs::path debians = root / "lib" / "nvidia-cuda-toolkit"; is_file(debians / "bin" / "nvcc")) {
    root = debians;
    toolkit.nvcc = root / "bin" / "nvcc";
  }
  toolkit.kind = kind_of(root);
  const bool on_windows = platform.system == "windows";
  const Layout layout = on_windows ? windows_layout(root, platform) : layout_of(root, toolkit.kind, dry_run);
  read_compiler_limits(toolkit, read_if_there(find_in(layout.headers, "crt/host_config.h")));
  toolkit.static_runtime = find_in(layout.libraries, on_windows ? "cudart_static.lib" : "libcudart_static.a");
  toolkit.libraries = (on_windows ? import_libraries : shared_libraries)(layout.libraries, toolkit.kind);
  toolkit.problem = missing_parts(layout, toolkit.kind, platform);
  if (toolkit.problem.empty() && toolkit.kind == "pypi") {
    toolkit.problem = mixed_wheels(root.parent_path().parent_path(), toolkit.version);
  }
}

}  // namespace opsmith
