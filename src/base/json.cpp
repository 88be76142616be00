#include "base/json.hpp"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "base/decoder.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxLevels = 64;
// An ordered object takes quadratic time to fill.
constexpr size_t kMaxKeys = 1024;

std::string describe_syntax_error(std::string message) {
  // The library's message starts with a tag such as "[json.exception.parse_error.101] ".
  message.erase(0, message.find(' ') + 1);
  // What it last read may be most of the file, and need not be UTF-8.
  if (const size_t quote = message.find("; last read: "); quote != std::string::npos) message.erase(quote);
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (says("UTF-8")) return message + "\n  fix: save the file as UTF-8";
  if (says("unexpected '}'; expected string") || says("unexpected ']'; expected '['")) {
    return message + "\n  fix: remove the comma after the last item";
  }
  if (says("invalid literal")) return message + "\n  fix: put text in plain double quotes, and start comments with //";
  if (says("after backslash")) return message + "\n  fix: write paths with /, or double each backslash";
  return message;
}

// A pass that builds nothing, and throws for what the parser would accept in silence or take too long over.
class Checker : public nlohmann::json_sax<Json> {
 public:
  explicit Checker(size_t max_keys) : max_keys_(max_keys) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    Level& level = levels_.back();
    level.key = name;
    if (!level.keys.insert(name).second) throw Error("\"" + place() + "\" is given twice\n  fix: merge the two");
    if (level.keys.size() > max_keys_) throw Error("an object has more than " + std::to_string(max_keys_) + " keys");
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    throw Error(describe_syntax_error(error.what()));
  }

 private:
  struct Level {
    std::set<std::string> keys;
    std::string key;
  };

  bool enter() {
    if (levels_.size() == kMaxLevels) throw Error("it nests more than " + std::to_string(kMaxLevels) + " levels deep");
    levels_.emplace_back();
    return true;
  }

  bool leave() {
    levels_.pop_back();
    return true;
  }

  std::string place() const {
    std::vector<std::string> keys;
    for (const Level& level : levels_) {
      if (!level.keys.empty()) keys.push_back(level.key);
    }
    return join(keys, ".");
  }

  size_t max_keys_;
  std::vector<Level> levels_;
};

// The parser would take a zero byte for the end of the file.
void refuse_zero_bytes(std::string_view text) {
  const size_t zero = text.find('\0');
  if (zero == std::string_view::npos) return;
  const std::string_view before = text.substr(0, zero);
  throw Error("line " + std::to_string(1 + std::count(before.begin(), before.end(), '\n')) +
              " holds a zero byte, so this is not text\n  fix: save the file as UTF-8");
}

}  // namespace

Json parse_json(std::string_view bytes) {
  const std::string text = decode_text(bytes);
  refuse_zero_bytes(text);
  Checker checker(kMaxKeys);
  Json::sax_parse(text, &checker, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

nlohmann::json parse_large_json(std::string_view text, size_t max_keys) try {
  refuse_zero_bytes(text);
  Checker checker(max_keys);
  Json::sax_parse(text, &checker);
  return nlohmann::json::parse(text);
} catch (const Error& error) {
  // The advice after the first line is for files that people edit.
  const std::string message = error.what();
  throw Error(message.substr(0, message.find('\n')));
}

}  // namespace opsmith
