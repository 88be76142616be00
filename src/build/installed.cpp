#include "build/installed.hpp"

#include <set>

#include "base/elf.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "build/shortfall.hpp"
#include "opsmith/abi.h"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/json_file.hpp"
#include "os/library.hpp"
#include "os/user_path.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Json = nlohmann::ordered_json;

// A key may be added under the same number, since readers pass over those that they do not know.
constexpr int kWheelFormat = 1;

[[noreturn]] void refuse_damaged(const fs::path& folder, const std::string& detail) {
  throw Error("the installed op in " + to_utf8(folder) + " is damaged: " + detail +
              "\n  fix: install its wheel again, with pip's --force-reinstall");
}

void require_readable(const fs::path& folder, const std::string& what, int found, int newest) {
  if (found < 1) refuse_damaged(folder, "its " + what + " is " + std::to_string(found));
  if (found <= newest) return;
  throw Error("the installed op in " + to_utf8(folder) + " has " + what + " " + std::to_string(found) +
              ", but this opsmith knows none later than " + std::to_string(newest) + "\n  fix: upgrade opsmith");
}

InstalledBackend backend_from(const Json& record) {
  return {record.value("library", ""), record.value("needs", std::vector<std::string>()),
          record.value("min_capability", 0), record.value("toolkit_version", 0),
          parse_architectures(join(record.value("architectures", std::vector<std::string>()), ";"))};
}

InstalledOp read_record(const fs::path& folder) try {
  const Json record = read_json_file(folder / kInstalledRecord);
  require_readable(folder, "wheel format", record.at("format").get<int>(), kWheelFormat);
  require_readable(folder, "interface version", record.at("interface").get<int>(), OPSMITH_ABI_VERSION);
  InstalledOp op{record.at("name").get<std::string>(), record.at("version").get<std::string>(),
                 record.at("platform").get<std::string>()};
  const Json& backends = record.at("backends");
  for (const Backend backend : {Backend::kCpu, Backend::kCuda}) {
    if (backends.contains(name_of(backend))) op.backends[backend] = backend_from(backends[name_of(backend)]);
  }
  if (op.backends.empty()) refuse_damaged(folder, "it lists no back end");
  return op;
} catch (const Json::exception& error) {
  refuse_damaged(folder, error.what());
}

// The loader would end the process on a library that is cut short.
void require_whole(const fs::path& folder, const fs::path& library, const Platform& platform) {
  if (!is_file(library)) refuse_damaged(folder, to_utf8(library.filename()) + " is missing");
  try {
    if (platform.system == "linux") read_elf_section(library, ".dynamic");
  } catch (const Error& error) {
    refuse_damaged(folder, error.what());
  }
}

// Only the loader knows all the places where it looks. Empty if the library loads.
std::string load_failure(const fs::path& library) {
  try {
    Library(library).keep_loaded();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

std::vector<fs::path> installed_places(const Folders& folders) {
  std::vector<fs::path> sites = folders.site_folders;
  if (sites.empty()) {
    const std::string separator(1, list_separator(host_platform()));
    for (const std::string& entry : split(environment_variable("PYTHONPATH"), separator)) {
      sites.push_back(path_in_variable("PYTHONPATH", entry));
    }
  }
  sites.push_back(folders.prebuilt.parent_path().parent_path());
  for (fs::path& site : sites) site /= kInstalledFolder;
  return sites;
}

}  // namespace

std::string record_text(const InstalledOp& op) {
  Json backends = Json::object();
  for (const auto& [backend, held] : op.backends) {
    Json& record = backends[name_of(backend)] = {{"library", held.library}, {"needs", held.needs}};
    if (backend != Backend::kCuda) continue;
    record["min_capability"] = held.min_capability;
    record["toolkit_version"] = held.toolkit_version;
    record["architectures"] = names_of(held.architectures);
  }
  const Json record = {{"format", kWheelFormat}, {"interface", OPSMITH_ABI_VERSION}, {"name", op.name},
                       {"version", op.version},  {"platform", op.platform},          {"backends", backends}};
  return record.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::vector<std::string> installed_ops(const Folders& folders) {
  std::set<std::string> names;
  for (const fs::path& place : installed_places(folders)) {
    for (const fs::path& folder : list_folder(place)) {
      if (is_file(folder / kInstalledRecord)) names.insert(to_utf8(folder.filename()));
    }
  }
  return {names.begin(), names.end()};
}

std::optional<Manifest> find_installed_op(const Folders& folders, const std::string& name) {
  if (!is_op_name(name)) return std::nullopt;
  for (const fs::path& place : installed_places(folders)) {
    const fs::path folder = place / name;
    if (!is_file(folder / kInstalledRecord)) continue;
    const InstalledOp op = read_record(folder);
    if (op.name != name) continue;  // some file systems ignore case
    Manifest manifest{op.name, folder / kInstalledSource, {}, op.version, folder};
    for (const auto& [backend, held] : op.backends) manifest.backends[backend].min_capability = held.min_capability;
    return manifest;
  }
  return std::nullopt;
}

InstalledLibrary find_installed_library(const Manifest& op, Backend backend, const Platform& platform,
                                        const GpuTarget& target) {
  const InstalledOp record = read_record(op.installed);
  const std::string wheel = "the wheel of " + op.name;
  const auto found = record.backends.find(backend);
  if (found == record.backends.end() || found->second.library.empty()) {
    return {.lack = wheel + " holds no " + name_of(backend) + " library"};
  }
  if (record.platform != name_of(platform)) {
    return {.lack = wheel + " is for " + record.platform + ", not " + name_of(platform)};
  }
  const InstalledBackend& held = found->second;
  if (fit_of(held.architectures, held.toolkit_version, target) == Fit::kNone) {
    return {.lack = wheel + " " + describe_shortfall(held.architectures, held.toolkit_version, target)};
  }
  const fs::path file = op.installed / path_from_utf8(held.library);
  require_whole(op.installed, file, platform);
  if (!held.needs.empty() && record.platform == name_of(host_platform())) {
    if (const std::string failure = load_failure(file); !failure.empty()) {
      return {.lack = wheel + " needs " + join(held.needs, ", ") + " from this machine: " + failure};
    }
  }
  return {file, held.architectures};
}

Manifest sources_of(const Manifest& installed) {
  if (!is_file(installed.folder / kManifestName)) {
    throw Error("it has no sources to build from\n  fix: get a wheel of " + installed.name +
                " that suits this machine, or its folder of sources");
  }
  return read_manifest(installed.folder);
}

}  // namespace opsmith
