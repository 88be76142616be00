#include "os/text.hpp"

#include <algorithm>
#include <charconv>

namespace opsmith {

std::string to_utf8(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

std::filesystem::path path_from_utf8(std::string_view text) { return std::u8string(text.begin(), text.end()); }

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.find_first_of(separators, begin), text.size());
    if (end > begin) pieces.emplace_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  std::string text;
  for (const std::string& piece : pieces) {
    if (&piece != &pieces.front()) text += separator;
    text += piece;
  }
  return text;
}

std::optional<int> parse_count(std::string_view text) {
  int value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  if (result.ec != std::errc() || result.ptr != text.data() + text.size() || text.starts_with('-')) return std::nullopt;
  return value;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    auto code = static_cast<unsigned char>(text[at]);
    // UTF-8 spells the controls from U+0080 to U+009F as 0xc2 and the code.
    const bool high_control = code == 0xc2 && at + 1 < text.size() && (text[at + 1] & 0xe0) == 0x80;
    if (high_control) code = static_cast<unsigned char>(text[++at]);
    if (high_control || code == 0x7f || (code < 0x20 && code != '\n' && code != '\t')) {
      shown += {'\\', 'x', kDigits[code >> 4], kDigits[code & 0xf]};
    } else {
      shown += text[at];
    }
  }
  return shown;
}

}  // namespace opsmith
