#include "runtime/signature.hpp"

#include <algorithm>
#include <cctype>

#include "base/error.hpp"

namespace opsmith::runtime {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Signature signature() {
    Signature parsed;
    expect("(");
    if (!accept(")")) {
      parsed.parameters.push_back(parameter(parsed));
      while (accept(",")) parsed.parameters.push_back(parameter(parsed));
      expect(")");
    }
    if (accept("->")) parsed.result = result();
    skip_spaces();
    if (!rest_.empty()) fail("'->' or the end");
    return parsed;
  }

 private:
  Parameter parameter(const Signature& so_far) {
    Parameter parsed;
    parsed.kind = kind_named(next_word());
    if (parsed.kind == OPSMITH_NONE) fail("a type (Tensor, Handle, bool, int, float or str)");
    expect(next_word());
    parsed.written = parsed.kind == OPSMITH_TENSOR && accept("!");
    parsed.optional = accept("?");
    parsed.list = accept("[]");
    parsed.name = next_word();
    if (parsed.name.empty()) fail("a name");
    const auto is_namesake = [&](const Parameter& earlier) { return earlier.name == parsed.name; };
    if (std::ranges::any_of(so_far.parameters, is_namesake)) fail("a name that is not yet taken");
    expect(parsed.name);
    return parsed;
  }

  int32_t result() {
    const int32_t kind = kind_named(next_word());
    if (kind == OPSMITH_NONE || kind == OPSMITH_TENSOR || kind == OPSMITH_STRING) {
      fail("a result type (Handle, bool, int or float)");
    }
    expect(next_word());
    return kind;
  }

  static int32_t kind_named(std::string_view word) {
    if (word == "Tensor") return OPSMITH_TENSOR;
    if (word == "Handle") return OPSMITH_HANDLE;
    if (word == "bool") return OPSMITH_BOOL;
    if (word == "int") return OPSMITH_INT;
    if (word == "float") return OPSMITH_FLOAT;
    if (word == "str") return OPSMITH_STRING;
    return OPSMITH_NONE;
  }

  // Leaves the word unread, so that an error can point at it.
  std::string_view next_word() {
    skip_spaces();
    const auto in_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    return {rest_.begin(), std::ranges::find_if_not(rest_, in_word)};
  }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("'" + std::string(token) + "'");
  }

  void skip_spaces() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  }

  [[noreturn]] void fail(const std::string& expected) const {
    const std::string place = rest_.empty() ? "at its end" : "at '" + std::string(rest_) + "'";
    throw Error("the signature '" + std::string(text_) + "' needs " + expected + " " + place);
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

Signature parse_signature(std::string_view text) { return Parser(text).signature(); }

const char* describe_kind(int32_t kind) {
  switch (kind) {
    case OPSMITH_BOOL: return "a bool";
    case OPSMITH_INT: return "an int";
    case OPSMITH_FLOAT: return "a float";
    case OPSMITH_STRING: return "a str";
    case OPSMITH_TENSOR: return "a tensor";
    case OPSMITH_HANDLE: return "a handle";
    case OPSMITH_LIST: return "a list";
    default: return "nothing";
  }
}

}  // namespace opsmith::runtime
