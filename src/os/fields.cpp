#include "os/fields.hpp"

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "os/files.hpp"

namespace opsmith {

std::string read_if_there(const std::filesystem::path& file) {
  try {
    return is_file(file) ? read_file(file) : "";
  } catch (const Error&) {
    return {};
  }
}

std::optional<std::string> field_of(std::string_view text, std::string_view name) {
  for (size_t at = text.find(name); at != std::string_view::npos; at = text.find(name, at + 1)) {
    if (at > 0 && text[at - 1] != '\n') continue;
    std::string_view rest = text.substr(at + name.size());
    rest = rest.substr(0, rest.find('\n'));
    const size_t gap = std::min(rest.find_first_not_of(" \t:="), rest.size());
    if (gap > 0) return first_line_of(rest.substr(gap));
  }
  return std::nullopt;
}

std::optional<uint64_t> leading_number(std::string_view text) {
  uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return std::nullopt;
  return value;
}

std::string first_line_of(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  text = text.substr(0, text.find('\n'));
  return std::string(text.substr(0, text.find_last_not_of(kBlanks) + 1));
}

}  // namespace opsmith
