// Ops that came in a wheel of their own. docs/wheel.md describes the layout, which later versions must go on reading:
//
//   <site folder>/opsmith_ops/<op>/{installed.json, cpu/, cuda/, source/}
//
// So nothing here depends on a content key, on the cache's formats or, until a build is needed, on the manifest's.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "build/folders.hpp"
#include "build/manifest.hpp"
#include "probe/platform.hpp"
#include "resolve/gpu_target.hpp"

namespace opsmith {

inline constexpr const char* kInstalledFolder = "opsmith_ops";
inline constexpr const char* kInstalledRecord = "installed.json";
inline constexpr const char* kInstalledSource = "source";

struct InstalledBackend {
  std::string library{};             // from the op's folder; empty if only its sources came
  std::vector<std::string> needs{};  // shared libraries that not every machine has
  int min_capability = 0;
  int toolkit_version = 0;
  std::vector<Architecture> architectures{};
};

struct InstalledOp {
  std::string name;
  std::string version;
  std::string platform;  // "linux-x86_64"
  std::map<Backend, InstalledBackend> backends{};
};

std::string record_text(const InstalledOp& op);

// Sorted by name. Ops are sought in Python's folders if they are known, else in PYTHONPATH's; then beside opsmith.
std::vector<std::string> installed_ops(const Folders& folders);

// Its recipes give only the oldest GPU; sources_of has the rest. Throws Error if it is damaged or needs a later
// opsmith.
std::optional<Manifest> find_installed_op(const Folders& folders, const std::string& name);

struct InstalledLibrary {
  std::filesystem::path file{};  // empty if the wheel has none that will do
  std::vector<Architecture> architectures{};
  std::string lack{};  // if so: what the wheel holds instead
};

InstalledLibrary find_installed_library(const Manifest& op, Backend backend, const Platform& platform,
                                        const GpuTarget& target);

// The op as it can be built from its wheel's sources. Throws Error if there are none.
Manifest sources_of(const Manifest& installed);

}  // namespace opsmith
