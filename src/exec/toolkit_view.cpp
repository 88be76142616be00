#include "exec/toolkit_view.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"
#include "base/sha256.hpp"
#include "os/files.hpp"
#include "os/links.hpp"
#include "probe/driver.hpp"
#include "probe/paths.hpp"
#include "resolve/objections.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// By path in the view. The first source to offer a name keeps it.
using Links = std::map<fs::path, fs::path>;

// CMake gives a program no run path to a folder that is on LIBRARY_PATH, so lib64 itself must stay off it.
constexpr const char* kLinkFolder = "link";

bool starts_with_any(const std::string& name, std::initializer_list<const char*> starts) {
  return std::any_of(starts.begin(), starts.end(), [&](const char* start) { return name.starts_with(start); });
}

// conda's bin holds the whole environment, whose programs must keep their place on PATH.
bool is_toolkit_program(const std::string& name) {
  return starts_with_any(name, {"__nvcc", "bin2c", "compute-sanitizer", "crt", "cu++filt", "cuda", "cuobjdump",
                                "fatbinary", "nvcc", "nvdisasm", "nvlink", "nvprune", "ptxas", "tileiras"});
}

std::string target_name(const Platform& platform) {
  return platform.processor == "aarch64" ? "sbsa-linux" : platform.processor + "-linux";
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

template <class Wanted>
void link_each(Links& links, const fs::path& place, const fs::path& folder, Wanted wanted) {
  for (const fs::path& path : list_folder(folder)) {
    const std::string name = file_name(path);
    if (wanted(name) && is_there(path)) links.emplace(place / path.filename(), path);
  }
}

// "libcurand.so" for "libcurand.so.10" and for itself; empty for what is no shared library.
std::string unversioned(const std::string& name) {
  const size_t suffix = (name + ".").find(".so.");
  return suffix == std::string::npos ? "" : name.substr(0, suffix + 3);
}

void link_library(Links& links, const fs::path& file) {
  links.emplace(fs::path("lib64") / file.filename(), file);
  const fs::path plain = path_from_utf8(unversioned(file_name(file)));
  if (plain.empty()) return;
  links.emplace("lib64" / plain, file);
  links.emplace(kLinkFolder / plain, file);
}

// A folder that is all NVIDIA's, with include and lib in it.
void link_tree(Links& links, const fs::path& top) {
  const auto is_not_pythons = [](const std::string& name) {
    return !name.starts_with("__init__") && name != "__pycache__";
  };
  link_each(links, "include", top / "include", is_not_pythons);
  for (const char* folder : {"lib64", "lib"}) {
    for (const fs::path& file : list_folder(top / folder)) {
      if (is_not_pythons(file_name(file)) && is_there(file)) link_library(links, file);
    }
  }
}

// Up to CUDA 12 each library's wheel has a folder. From 13 most share one, and any such folder is a leftover.
bool belongs_to(const std::string& wheel, int major) {
  if (wheel.starts_with("cu") && parse_count(wheel.substr(2))) return wheel == "cu" + std::to_string(major);
  return major < 13 || wheel == "cudnn" || wheel == "nccl" || wheel == "cusparselt" || wheel == "nvshmem";
}

Links links_for(const Toolkit& toolkit, const std::vector<fs::path>& site_folders, const Platform& platform) {
  const fs::path root = toolkit.nvcc.parent_path().parent_path();
  const fs::path target = root / "targets" / target_name(platform);
  Links links;
  link_each(links, "bin", root / "bin", is_toolkit_program);
  for (const fs::path& top : {root, target}) {
    if (is_folder(top / "nvvm")) links.emplace("nvvm", top / "nvvm");
  }
  link_tree(links, target);
  if (toolkit.kind == "conda") {
    link_each(links, "include", root / "include",
              [](const std::string& name) { return starts_with_any(name, {"cudnn", "cutensor", "nccl"}); });
    for (const auto& [name, file] : toolkit.libraries) link_library(links, file);
  } else {
    link_tree(links, root);
  }
  for (const fs::path& site : site_folders) {
    for (const fs::path& wheel : list_folder(site / "nvidia")) {
      if (belongs_to(file_name(wheel), cuda_major(toolkit.version))) link_tree(links, wheel);
    }
  }
  if (const auto stubs = links.find("lib64/stubs"); stubs != links.end() && is_file(stubs->second / "libcuda.so")) {
    links.emplace(fs::path(kLinkFolder) / "libcuda.so", stubs->second / "libcuda.so");
  }
  return links;
}

// nvcc finds its parts from the name that it was started by, so in the view it reads the view's headers and libraries,
// and tells CMake of those. Its profile, which differs by packager, may look for them at the top or under targets.
Links inner_links(const Links& links, const Platform& platform) {
  const fs::path target = fs::path("targets") / target_name(platform);
  Links inner = {{"lib", "lib64"}, {target / "lib", "../../lib64"}};
  for (const char* name : {"bin", "include", "lib64"}) inner.emplace(target / name, fs::path("../..") / name);
  if (links.contains("nvvm")) inner.emplace(target / "nvvm", "../../nvvm");
  return inner;
}

void publish(const fs::path& view, const Links& links, const Links& inner) {
  const auto is_whole = [&] {
    const auto leads_somewhere = [&](const auto& link) { return is_there(view / link.first); };
    return std::all_of(links.begin(), links.end(), leads_somewhere) &&
           std::all_of(inner.begin(), inner.end(), leads_somewhere);
  };
  if (is_whole()) return;
  make_folders(view.parent_path());
  const ScratchFolder scratch(view.parent_path());
  const fs::path staged = scratch.path() / "view";
  for (const char* name : {"bin", "include", "lib64", kLinkFolder}) make_folders(staged / name);
  for (const auto& [name, target] : links) make_link(target, staged / name);
  for (const auto& [name, target] : inner) {
    make_folders((staged / name).parent_path());
    make_link(target, staged / name);
  }
  // Another run may have won the race, and be using its view already.
  std::error_code error;
  fs::rename(staged, view, error);
  if (is_whole()) return;
  fs::rename(view, scratch.path() / "damaged", error);
  fs::rename(staged, view, error);
  if (!is_whole()) throw Error("cannot make " + to_utf8(view) + ": " + error.message());
}

bool is_conventional(const Toolkit& toolkit, const fs::path& root) {
  if (toolkit.kind != "installer" || !is_file(root / "include" / "cuda_runtime.h")) return false;
  return is_file(root / "lib64" / "libcudart.so") &&
         (!toolkit.libraries.contains("curand") || is_file(root / "lib64" / "libcurand.so"));
}

}  // namespace

ToolkitHome provide_home(const Toolkit& toolkit, const std::vector<fs::path>& site_folders, const Platform& platform,
                         const fs::path& views) {
  const fs::path root = toolkit.nvcc.parent_path().parent_path();
  if (platform.system == "windows") {
    // Builds look in lib/x64, but conda's CUDA 12 has its libraries in lib.
    const fs::path libraries = toolkit.static_runtime.parent_path();
    return {root, toolkit.nvcc, file_name(libraries) == "lib" ? libraries : fs::path()};
  }
  if (toolkit.kind == "debian") {
    const fs::path usr = root.parent_path().parent_path();
    return {usr, usr / "bin" / "nvcc"};
  }
  // Without a profile beside it, nvcc is a wrapper, and a link would not change where it looks.
  if (is_conventional(toolkit, root) || !is_file(root / "bin" / "nvcc.profile")) {
    const fs::path stubs = root / "lib64" / "stubs";
    return {root, toolkit.nvcc, is_folder(stubs) ? stubs : fs::path()};
  }

  const std::string needed = "the toolkit at " + to_utf8(root) + " needs a folder of links in the cache";
  const std::string fix = "\n  fix: set OPSMITH_CACHE to a folder of yours, with no $, `, : or quote in its path";
  if (views.empty()) throw Error(needed + ", but there is no home folder" + fix);
  if (!survives_nvcc(to_utf8(views)) || to_utf8(views).find(':') != std::string::npos) {
    throw Error(needed + ", but builds cannot use the path " + to_utf8(views) + fix);
  }
  const Links links = links_for(toolkit, site_folders, platform);
  std::string listing;
  for (const auto& [name, target] : links) listing += to_utf8(name) + '\0' + to_utf8(target) + '\0';
  const fs::path view =
      views / ("cuda-" + cuda_version_name(toolkit.version) + "-" + toolkit.kind + "-" + sha256(listing).substr(0, 12));
  try {
    publish(view, links, inner_links(links, platform));
  } catch (const Error& error) {
    throw Error(needed + "\n  " + error.what() + fix);
  }
  const auto runtime = links.find("lib64/libcudart.so");
  return {view, view / "bin" / "nvcc", view / kLinkFolder, true,
          runtime == links.end() ? fs::path() : runtime->second.parent_path()};
}

}  // namespace opsmith
