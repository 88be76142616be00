#include "model/settings.hpp"

#include <algorithm>
#include <cmath>

#include "base/decoder.hpp"
#include "base/json.hpp"
#include "model/messages.hpp"

namespace opsmith::model {
namespace {

// Python's literals are not JSON. As strings they are harmless in a key that nobody reads, and refused as a number.
std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  bool in_string = false;
  for (size_t at = 0; at < text.size();) {
    std::string_view piece = text.substr(at, in_string && text[at] == '\\' ? 2 : 1);
    const char* quote = "";
    if (piece == "\"") in_string = !in_string;
    for (const std::string_view literal : {"NaN", "Infinity", "-Infinity"}) {
      if (in_string || !text.substr(at).starts_with(literal)) continue;
      piece = literal;
      quote = "\"";
    }
    quoted.append(quote).append(piece).append(quote);
    at += piece.size();
  }
  return quoted;
}

bool is_positive(const nlohmann::json& value) { return value.is_number() && value.get<double>() > 0; }

}  // namespace

Settings Settings::parse(std::string_view bytes) {
  return {nlohmann::json(parse_json(quote_non_finite(decode_text(bytes)))), ""};
}

Settings::Settings(nlohmann::json object, std::string path) : object_(std::move(object)), path_(std::move(path)) {
  if (!object_.is_object()) throw Error("it must hold an object, but holds " + shown(object_));
}

const nlohmann::json& Settings::operator[](const std::string& key) const {
  static const nlohmann::json absent;
  const auto found = object_.find(key);
  return found == object_.end() ? absent : *found;
}

int64_t Settings::count(const std::string& key, std::optional<int64_t> otherwise, int64_t least, int64_t most) const {
  if (otherwise && !has(key)) return *otherwise;
  const double value = (*this)[key].is_number() ? (*this)[key].get<double>() : std::nan("");
  if (value != std::floor(value) || value < static_cast<double>(least) || value > static_cast<double>(most)) {
    refuse(key, "must be a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return static_cast<int64_t>(value);
}

double Settings::number(const std::string& key, std::optional<double> otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  if (!is_positive((*this)[key]) && (*this)[key] != 0) refuse(key, "must be a finite number, and not negative");
  return (*this)[key].get<double>();
}

double Settings::positive(const std::string& key, std::optional<double> otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  if (!is_positive((*this)[key])) refuse(key, "must be a finite number above 0");
  return (*this)[key].get<double>();
}

bool Settings::flag(const std::string& key, bool otherwise) const {
  if (!object_.contains(key)) return otherwise;
  const nlohmann::json& value = (*this)[key];
  // As Python takes them.
  if (value.is_null() || value == false || value == 0) return false;
  if (value != true && value != 1) refuse(key, "must be true or false");
  return true;
}

std::string Settings::text(const std::string& key) const {
  if (!(*this)[key].is_string()) refuse(key, "must be a string");
  return (*this)[key].get<std::string>();
}

Settings Settings::object(const std::string& key) const {
  if (!(*this)[key].is_object()) refuse(key, "must be an object");
  return {(*this)[key], path_ + key + "."};
}

Settings Settings::object_or_empty(const std::string& key) const {
  return has(key) ? object(key) : Settings(nlohmann::json::object(), path_ + key + ".");
}

std::vector<double> Settings::positives(const std::string& key, int64_t length) const {
  const nlohmann::json& list = (*this)[key];
  if (!list.is_array() || std::ssize(list) != length || !std::all_of(list.begin(), list.end(), is_positive)) {
    refuse(key, "must be a list of " + std::to_string(length) + " numbers above 0");
  }
  return list.get<std::vector<double>>();
}

void Settings::refuse(const std::string& key, const std::string& rest) const {
  throw Error(shown(path_ + key) + " is " + (object_.contains(key) ? shown((*this)[key]) : "missing") + ", but " +
              rest);
}

}  // namespace opsmith::model
