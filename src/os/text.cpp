#include "os/text.hpp"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "os/error.hpp"

namespace opsmith {
namespace {

void append_utf8(std::string& text, char32_t code) {
  constexpr unsigned char kLeads[] = {0x00, 0xc0, 0xe0, 0xf0};
  const int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(kLeads[trailing] | code >> 6 * trailing);
  for (int left = trailing - 1; left >= 0; --left) text += static_cast<char>(0x80 | (code >> 6 * left & 0x3f));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::string text;
  const auto require = [&](bool is_sound) {
    if (is_sound) return;
    throw Error("line " + std::to_string(1 + std::count(text.begin(), text.end(), '\n')) +
                " is broken UTF-16\n  fix: save the file as UTF-8");
  };
  const auto take = [&] {
    require(bytes.size() >= 2);
    const char32_t high = static_cast<unsigned char>(bytes[big_endian ? 0 : 1]);
    const char32_t low = static_cast<unsigned char>(bytes[big_endian ? 1 : 0]);
    bytes.remove_prefix(2);
    return static_cast<char32_t>(high << 8 | low);
  };
  while (!bytes.empty()) {
    char32_t code = take();
    if ((code & 0xf800) == 0xd800) {
      const char32_t second = take();
      require(code < 0xdc00 && (second & 0xfc00) == 0xdc00);
      code = 0x10000 + ((code & 0x3ff) << 10 | (second & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

char lower(char letter) { return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter; }

// Levenshtein's, whatever the case.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t at = 1; at < row.size(); ++at) {
      const size_t replaced = diagonal + (lower(letter) == lower(to[at - 1]) ? 0 : 1);
      diagonal = row[at];
      row[at] = std::min({replaced, row[at] + 1, row[at - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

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

std::string upper_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return text;
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

std::optional<int> parse_count(std::string_view text) {
  int value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  if (result.ec != std::errc() || result.ptr != text.data() + text.size() || text.starts_with('-')) return std::nullopt;
  return value;
}

std::string decode_text(std::string_view bytes) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  const bool big_endian = bytes.starts_with("\xfe\xff") || bytes.starts_with('\0');
  const bool little_endian = bytes.starts_with("\xff\xfe") || (bytes.size() > 1 && bytes[1] == '\0');
  const std::string utf8 = big_endian || little_endian ? from_utf16(bytes, big_endian) : std::string(bytes);
  std::string text;
  for (size_t at = utf8.starts_with(kMark) ? kMark.size() : 0; at < utf8.size(); ++at) {
    if (utf8[at] != '\r') {
      text += utf8[at];
    } else if (utf8[at + 1] != '\n') {
      text += '\n';
    }
  }
  return text;
}

std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& choices) {
  std::optional<std::string> best;
  double least = 0.6;  // the share of the letters that may differ
  for (const std::string& choice : choices) {
    const double share = static_cast<double>(edit_distance(word, choice)) /
                         static_cast<double>(std::max({word.size(), choice.size(), size_t{1}}));
    if (share < least) {
      best = choice;
      least = share;
    }
  }
  return best;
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
