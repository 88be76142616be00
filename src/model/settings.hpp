// An object of config.json, read by type. A value of another type, or out of range, throws an Error that names its key.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith::model {

class Settings {
 public:
  // The largest size of any axis, and the longest sequence.
  static constexpr int64_t kMaxCount = int64_t{1} << 30;

  // Takes what parse_json does, and the NaN and Infinity that Python writes.
  static Settings parse(std::string_view bytes);

  // `path` goes before a key in messages.
  Settings(nlohmann::json object, std::string path);

  const nlohmann::json& all() const { return object_; }

  // Gives a value to a key that is absent. One that is null stays so.
  void assume(const std::string& key, const nlohmann::json& value) { object_.emplace(key, value); }

  void replace(const std::string& key, const nlohmann::json& value) { object_[key] = value; }

  // Null for a key that is absent.
  const nlohmann::json& operator[](const std::string& key) const;
  bool has(const std::string& key) const { return !(*this)[key].is_null(); }

  // Each is an error for a key that is absent or null, unless there is an `otherwise`.
  int64_t count(const std::string& key, std::optional<int64_t> otherwise = {}, int64_t least = 1,
                int64_t most = kMaxCount) const;
  double number(const std::string& key, std::optional<double> otherwise = {}) const;  // not negative
  double positive(const std::string& key, std::optional<double> otherwise = {}) const;
  bool flag(const std::string& key, bool otherwise) const;
  std::string text(const std::string& key) const;
  Settings object(const std::string& key) const;
  Settings object_or_empty(const std::string& key) const;
  std::vector<double> positives(const std::string& key, int64_t length) const;

  // "KEY is VALUE, but " and the rest.
  [[noreturn]] void refuse(const std::string& key, const std::string& rest) const;

 private:
  nlohmann::json object_;
  std::string path_;
};

}  // namespace opsmith::model
