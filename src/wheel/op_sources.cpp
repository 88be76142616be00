#include "wheel/op_sources.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.hpp"
#include "build/content_key.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// Empty unless it lies inside.
std::string name_within(const fs::path& folder, const fs::path& path) {
  const fs::path relative = path.lexically_normal().lexically_relative(folder.lexically_normal());
  if (relative.empty() || *relative.begin() == "..") return {};
  std::vector<std::string> parts;
  for (const fs::path& part : relative) {
    if (!part.empty()) parts.push_back(to_utf8(part));
  }
  return join(parts, "/");
}

bool is_utf8(const std::string& text) {
  using Json = nlohmann::json;
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::ignore)) == text;
}

// Installers read a backslash as the end of a folder's name, and RECORD by lines of UTF-8.
bool fits_a_wheel(const std::string& name) {
  return !name.empty() && name.find_first_of("\\\r\n") == std::string::npos && is_utf8(name);
}

std::vector<Member> none_because(const std::string& path, const Observer& observer) {
  observer.tell("note: the wheel gets no sources, since " + path + " is not a plain path within the op's folder");
  return {};
}

}  // namespace

std::vector<Member> op_sources(const Folders& folders, const Manifest& op, const Observer& observer) {
  std::set<fs::path> files = {op.folder / kManifestName};
  std::set<std::string> include_dirs;
  for (const auto& [backend, recipe] : op.backends) {
    for (const auto* list : {&recipe.sources, &recipe.simd_sources, &recipe.include_dirs, &recipe.library_files}) {
      for (const std::string& item : *list) {
        const fs::path path = path_from_utf8(item);
        if (path.has_root_path() || name_within(op.folder, op.folder / path).empty())
          return none_because(item, observer);
      }
    }
    for (const std::string& item : recipe.include_dirs)
      include_dirs.insert(name_within(op.folder, op.folder / path_from_utf8(item)));
    files.merge(scope_of_key(make_blueprint(folders, op, backend, host_platform())).files);
  }

  // The op's folder may hold the environment that opsmith is in, or lie among the bundled ops.
  const bool among_ours = !name_within(folders.ops, op.folder).empty();
  std::vector<Member> sources;
  for (const fs::path& file : files) {
    const std::string name = name_within(op.folder, file);
    const bool ours = !name_within(folders.include, file).empty() || !name_within(folders.ops, file).empty();
    if (ours && (name.empty() || !among_ours)) continue;
    if (!fits_a_wheel(name)) return none_because(to_utf8(file), observer);
    sources.push_back({name, read_file(file)});
    std::erase_if(include_dirs,
                  [&](const std::string& folder) { return folder == "." || name.starts_with(folder + "/"); });
  }
  // The manifest needs them to exist, and a wheel holds no empty folder.
  for (const std::string& folder : include_dirs) sources.push_back({folder + "/.keep", ""});
  return sources;
}

std::vector<Member> license_files(const Manifest& op) {
  std::vector<Member> files;
  for (const fs::path& file : list_folder(op.folder)) {
    const std::string name = to_utf8(file.filename());
    const auto prefixes = {"LICENSE", "LICENCE", "COPYING", "NOTICE"};
    const bool is_license =
        std::any_of(prefixes.begin(), prefixes.end(), [&](auto prefix) { return name.starts_with(prefix); });
    if (is_license && is_file(file) && fits_a_wheel(name)) files.push_back({name, read_file(file)});
  }
  return files;
}

}  // namespace opsmith
