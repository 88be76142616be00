// One JSON object of a manifest. It knows where it is, so that each mistake can say so.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

namespace opsmith {

// Every accessor throws Error, naming the file and the key, for a value of the wrong kind.
class Section {
 public:
  using Strings = std::vector<std::string>;

  // `name` is empty for the top level.
  Section(const nlohmann::ordered_json& object, std::filesystem::path file, std::string name)
      : object_(object), file_(std::move(file)), name_(std::move(name)) {}

  [[noreturn]] void reject(const std::string& key, const std::string& complaint) const;

  const std::string& name() const { return name_; }
  std::filesystem::path folder() const { return file_.parent_path(); }
  Strings keys() const;
  bool has(const char* key) const { return object_.contains(key); }

  Section section(const char* key) const;
  std::string string(const char* key) const;
  // These two give an empty list for a key that is missing.
  Strings strings(const char* key) const;
  Strings paths(const char* key, std::filesystem::file_type type) const;

  // Rejects `key` unless `item` leads from the op's folder to something of that type.
  void require_path(const char* key, const std::string& item, std::filesystem::file_type type) const;

 private:
  const nlohmann::ordered_json& object_;
  std::filesystem::path file_;
  std::string name_;
};

}  // namespace opsmith
