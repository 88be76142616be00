#include "build/manifest_section.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/files.hpp"
#include "os/user_path.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// A line to end a complaint with, if a file of nearly that name is there.
std::string hint_for(const fs::path& folder, const std::string& item) {
  if (item.find('\\') != std::string::npos) return "\n  fix: write paths with /";
  if (item.find('*') != std::string::npos) return "\n  fix: name each one; patterns are not expanded";
  const fs::path path = path_from_utf8(item);
  Section::Strings names;
  for (const fs::path& other : list_folder(folder / path.parent_path())) {
    if (other.filename() != path.filename()) names.push_back(to_utf8(other.filename()));
  }
  const std::optional<std::string> meant = nearest(to_utf8(path.filename()), names);
  return meant ? "\n  fix: did you mean " + to_utf8(path.parent_path() / path_from_utf8(*meant)) + "?" : "";
}

}  // namespace

void Section::reject(const std::string& key, const std::string& complaint) const {
  throw Error(to_utf8(file_) + ": \"" + (name_.empty() ? key : name_ + "." + key) + "\" " + complaint);
}

Section::Strings Section::keys() const {
  Strings names;
  for (const auto& item : object_.items()) names.push_back(item.key());
  return names;
}

Section Section::section(const char* key) const {
  if (!object_[key].is_object()) reject(key, "must be an object");
  return {object_[key], file_, key};
}

std::string Section::string(const char* key) const {
  if (!has(key)) reject(key, "is missing");
  if (!object_[key].is_string()) reject(key, "must be a string in quotes");
  return object_[key].get<std::string>();
}

Section::Strings Section::strings(const char* key) const {
  if (!has(key)) return {};
  if (!object_[key].is_array()) reject(key, "must be a list of strings");
  Strings items;
  for (const auto& item : object_[key]) {
    if (!item.is_string()) reject(key, std::string("must hold only strings, but holds a ") + item.type_name());
    const auto& text = items.emplace_back(item.get<std::string>());
    if (text.empty() || text.find_first_of(std::string_view("\0\r\n", 3)) != std::string::npos) {
      reject(key, "holds a string that is empty or is not one line of text");
    }
  }
  return items;
}

Section::Strings Section::paths(const char* key, fs::file_type type) const {
  Strings items = strings(key);
  for (std::string& item : items) {
    item = expand_home(item);
    require_path(key, item, type);
    if (std::count(items.begin(), items.end(), item) > 1) reject(key, "names " + item + " twice");
  }
  return items;
}

void Section::require_path(const char* key, const std::string& item, fs::file_type type) const {
  std::error_code ignored;
  if (fs::status(folder() / path_from_utf8(item), ignored).type() == type) return;
  reject(key, "names " + item + ", but there is no such " + (type == fs::file_type::regular ? "file" : "folder") +
                  hint_for(folder(), item));
}

}  // namespace opsmith
