#include "probe/machine_json.hpp"

#include <limits>
#include <type_traits>

#include "base/error.hpp"
#include "base/text.hpp"
#include "probe/machine_fields.hpp"

namespace opsmith {
namespace {

using Json = nlohmann::ordered_json;
using std::is_same_v;

template <class Value, template <class...> class Template>
constexpr bool kIsA = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIsA<Template<Arguments...>, Template> = true;

// A path or a tool's output may hold bytes that are not UTF-8, which JSON cannot.
std::string as_unicode(const std::string& text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
}

Json spell(int number, Spelling spelling) {
  if (spelling == Spelling::kNumber) return number;
  if (spelling == Spelling::kCudaVersion) return cuda_version_name(number);
  return std::to_string(number / 10) + "." + std::to_string(number % 10);
}

// A member that is not optional says "unknown" by being empty or 0.
template <class Value>
bool is_unknown(const Value& value) {
  if constexpr (is_same_v<Value, int> || is_same_v<Value, Version> || is_same_v<Value, std::string> ||
                is_same_v<Value, std::filesystem::path>) {
    return value == Value{};
  } else {
    return false;
  }
}

template <class Value>
Json write(Value& value, Spelling spelling) {
  if constexpr (is_same_v<Value, bool> || is_same_v<Value, uint64_t>) {
    return value;
  } else if constexpr (is_same_v<Value, int>) {
    return spell(value, spelling);
  } else if constexpr (is_same_v<Value, std::string>) {
    return as_unicode(value);
  } else if constexpr (is_same_v<Value, std::filesystem::path>) {
    return as_unicode(to_utf8(value));
  } else if constexpr (is_same_v<Value, Version>) {
    return name_of(value);
  } else if constexpr (kIsA<Value, std::optional>) {
    return value ? write(*value, spelling) : Json();
  } else if constexpr (kIsA<Value, std::vector>) {
    Json list = Json::array();
    for (auto& item : value) list.push_back(write(item, spelling));
    return list;
  } else if constexpr (kIsA<Value, std::map>) {
    Json object = Json::object();
    for (auto& [key, item] : value) object[as_unicode(key)] = write(item, spelling);
    return object;
  } else {
    Json object = Json::object();
    each_field(value, [&](const char* key, auto& member, Spelling its_spelling = Spelling::kNumber) {
      object[key] = is_unknown(member) ? Json() : write(member, its_spelling);
    });
    return object;
  }
}

// A value, and the way to it for messages: "machine.tools.toolkits[0].version".
class Source {
 public:
  Source(const Json& json, std::string key) : json_(json), key_(std::move(key)) {}

  const Json& json() const { return json_; }
  Source at(size_t index) const { return {json_[index], key_ + "[" + std::to_string(index) + "]"}; }
  Source at(const std::string& name) const { return {json_[name], key_ + "." + name}; }

  void require(bool holds, const std::string& wanted) const {
    constexpr size_t kLongestQuote = 60;
    if (holds) return;
    const std::string found = json_.is_structured() ? std::string("an ") + json_.type_name()
                                                    : json_.dump(-1, ' ', true, Json::error_handler_t::replace);
    throw Error(key_ + " is " + found.substr(0, kLongestQuote) + ", but must be " + wanted);
  }

  std::string text() const {
    require(json_.is_string(), "a string");
    return json_.get<std::string>();
  }

  uint64_t count(uint64_t most) const {
    const bool is_count = json_.is_number_unsigned() || (json_.is_number_integer() && json_.get<int64_t>() >= 0);
    require(is_count && json_.get<uint64_t>() <= most, "a whole number from 0 to " + std::to_string(most));
    return json_.get<uint64_t>();
  }

  Version version() const {
    const std::optional<Version> version = json_.is_string() ? parse_version(text()) : std::nullopt;
    require(version.has_value(), "a version in quotes, such as \"12.8\"");
    return version.value_or(Version{});
  }

  int number(Spelling spelling) const {
    if (spelling == Spelling::kNumber) return static_cast<int>(count(std::numeric_limits<int>::max()));
    const bool is_cuda = spelling == Spelling::kCudaVersion;
    const Version parts = version();
    require(parts.major < 1000 && parts.minor < (is_cuda ? 100 : 10), is_cuda ? "a CUDA version" : "a capability");
    return is_cuda ? 1000 * parts.major + 10 * parts.minor : 10 * parts.major + parts.minor;
  }

 private:
  const Json& json_;
  std::string key_;
};

template <class Value>
void read(const Source& source, Value& value, Spelling spelling) {
  const Json& json = source.json();
  if constexpr (is_same_v<Value, bool>) {
    source.require(json.is_boolean(), "true or false");
    value = json.get<bool>();
  } else if constexpr (is_same_v<Value, uint64_t>) {
    value = source.count(std::numeric_limits<uint64_t>::max());
  } else if constexpr (is_same_v<Value, int>) {
    value = source.number(spelling);
  } else if constexpr (is_same_v<Value, std::string>) {
    value = source.text();
  } else if constexpr (is_same_v<Value, std::filesystem::path>) {
    value = path_from_utf8(source.text());
  } else if constexpr (is_same_v<Value, Version>) {
    value = source.version();
  } else if constexpr (kIsA<Value, std::optional>) {
    read(source, value.emplace(), spelling);
  } else if constexpr (kIsA<Value, std::vector>) {
    source.require(json.is_array(), "an array");
    for (size_t index = 0; index < json.size(); ++index) read(source.at(index), value.emplace_back(), spelling);
  } else if constexpr (kIsA<Value, std::map>) {
    source.require(json.is_object(), "an object");
    for (const auto& item : json.items()) read(source.at(item.key()), value[item.key()], spelling);
  } else {
    source.require(json.is_object(), "an object");
    each_field(value, [&](const std::string& key, auto& member, Spelling its_spelling = Spelling::kNumber) {
      if (json.contains(key) && !json[key].is_null()) read(source.at(key), member, its_spelling);
    });
  }
}

}  // namespace

Json machine_to_json(const Machine& machine) {
  // The lists of fields serve reading too, so they take nothing const.
  Machine copy = machine;
  return write(copy, Spelling::kNumber);
}

Machine machine_from_json(const Json& facts) {
  Machine machine;
  read(Source(facts, "machine"), machine, Spelling::kNumber);
  return machine;
}

}  // namespace opsmith
