#include "build/manifest.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "os/error.hpp"
#include "os/files.hpp"
#include "os/text.hpp"
#include "resolve/architecture.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Json = nlohmann::json;
using Strings = std::vector<std::string>;

constexpr int kFormat = 1;

// One JSON object of the manifest. It knows where it is, so that each mistake can say so.
class Section {
 public:
  Section(const Json& object, fs::path file, std::string prefix)
      : object_(object), file_(std::move(file)), prefix_(std::move(prefix)) {}

  [[noreturn]] void reject(const std::string& key, const std::string& complaint) const {
    throw Error(to_utf8(file_) + ": \"" + prefix_ + key + "\" " + complaint);
  }

  void allow_only(const Strings& keys) const {
    for (const auto& item : object_.items()) {
      if (std::find(keys.begin(), keys.end(), item.key()) == keys.end()) {
        reject(item.key(), "is not a key; the keys here are " + join(keys, ", "));
      }
    }
  }

  bool has(const char* key) const { return object_.contains(key); }

  Section section(const char* key) const {
    if (!object_[key].is_object()) reject(key, "must be an object");
    return {object_[key], file_, prefix_ + key + "."};
  }

  std::string string(const char* key) const {
    if (!has(key)) reject(key, "is missing");
    if (!object_[key].is_string()) reject(key, "must be a string in quotes");
    return object_[key].get<std::string>();
  }

  Strings strings(const char* key) const {
    if (!has(key)) return {};
    const Json& list = object_[key];
    if (!list.is_array()) reject(key, "must be a list of strings");
    Strings items;
    for (const Json& item : list) {
      if (!item.is_string()) reject(key, std::string("must hold only strings, but holds a ") + item.type_name());
      const auto& text = items.emplace_back(item.get<std::string>());
      if (text.empty() || text.find_first_of(std::string_view("\0\r\n", 3)) != std::string::npos) {
        reject(key, "holds a string that is empty or is not one line of text");
      }
    }
    return items;
  }

  Strings paths(const char* key, fs::file_type type) const {
    Strings items = strings(key);
    for (const std::string& item : items) {
      std::error_code ignored;
      if (fs::status(file_.parent_path() / path_from_utf8(item), ignored).type() != type) {
        reject(key, "names " + item + ", but there is no such " + (type == fs::file_type::regular ? "file" : "folder"));
      }
      if (std::count(items.begin(), items.end(), item) > 1) reject(key, "names " + item + " twice");
    }
    return items;
  }

 private:
  const Json& object_;
  fs::path file_;
  std::string prefix_;
};

Json parse(const fs::path& file) {
  try {
    Json document = Json::parse(read_file(file), nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    if (!document.is_object()) throw Error(to_utf8(file) + ": the manifest must be a JSON object");
    return document;
  } catch (const Json::exception& error) {
    // The library's message starts with a tag such as "[json.exception.parse_error.101] ".
    const std::string message = error.what();
    throw Error(to_utf8(file) + ": " + message.substr(message.find(' ') + 1));
  }
}

// The name becomes part of file names.
std::string read_name(const Section& top) {
  std::string name = top.string("name");
  const auto is_allowed = [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || (letter >= '0' && letter <= '9') ||
           letter == '_';
  };
  if (name.empty() || name.size() > 64 || !std::all_of(name.begin(), name.end(), is_allowed)) {
    top.reject("name", "must be 1 to 64 letters, digits or underscores");
  }
  return name;
}

int read_min_capability(const Section& cuda) {
  if (!cuda.has("min_arch")) return 0;
  const std::string text = cuda.string("min_arch");
  const std::optional<int> capability = parse_capability(text);
  if (!capability) cuda.reject("min_arch", "must be a compute capability such as \"7.5\", but is \"" + text + "\"");
  return *capability;
}

void add_settings(Recipe& recipe, const Section& section, Backend backend) {
  for (const std::string& folder : section.paths("include_dirs", fs::file_type::directory)) {
    recipe.include_dirs.push_back(folder);
  }
  for (const std::string& define : section.strings("defines")) recipe.defines.push_back(define);
  for (const std::string& flag : section.strings("flags")) {
    if (backend == Backend::kCuda && (!survives_nvcc(flag) || flag.find_first_of(";&|<>") != std::string::npos)) {
      section.reject("flags", "holds " + flag + ", which nvcc would hand to a shell; put a macro under \"defines\"");
    }
    recipe.flags.push_back(flag);
  }
}

Recipe read_recipe(const Section& top, Backend backend) {
  const Section own = top.section(name_of(backend));
  own.allow_only(
      {"sources", backend == Backend::kCpu ? "simd_sources" : "min_arch", "include_dirs", "defines", "flags"});
  Recipe recipe;
  recipe.sources = own.paths("sources", fs::file_type::regular);
  recipe.simd_sources = own.paths("simd_sources", fs::file_type::regular);
  recipe.min_capability = read_min_capability(own);
  if (recipe.sources.empty()) own.reject("sources", "must name at least one file");
  for (const std::string& source : recipe.sources) {
    if (backend == Backend::kCuda && source.find('"') != std::string::npos) {
      own.reject("sources", "names " + source + ", but nvcc cannot take a double quote in a source's name");
    }
  }
  add_settings(recipe, top, backend);
  add_settings(recipe, own, backend);
  return recipe;
}

}  // namespace

Manifest read_manifest(const fs::path& folder) {
  Manifest manifest;
  manifest.folder = fs::weakly_canonical(fs::absolute(folder));
  const fs::path file = manifest.folder / kManifestName;
  const Json document = parse(file);
  const Section top(document, file, "");
  if (!top.has("format")) top.reject("format", "is missing; add \"format\": " + std::to_string(kFormat));
  if (document["format"] != kFormat) {
    top.reject("format", "must be " + std::to_string(kFormat) + "; a later format needs a later opsmith");
  }
  top.allow_only({"format", "name", "include_dirs", "defines", "cpu", "cuda"});
  manifest.name = read_name(top);
  for (const Backend backend : {Backend::kCpu, Backend::kCuda}) {
    if (top.has(name_of(backend))) manifest.backends[backend] = read_recipe(top, backend);
  }
  if (manifest.backends.empty()) top.reject("cpu", "and \"cuda\" are both missing; an op needs at least one");
  return manifest;
}

}  // namespace opsmith
