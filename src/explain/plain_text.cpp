#include "explain/plain_text.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"

namespace opsmith::explain {
namespace {

constexpr size_t kSampleBytes = 8192;

bool is_odd_control(char byte) { return (byte > 0 && byte < '\a') || (byte > '\x0f' && byte < ' ' && byte != '\x1b'); }

// The length of the character that starts the text, or 0 if it is not UTF-8.
size_t read_utf8(std::string_view text, char32_t& code) {
  code = static_cast<unsigned char>(text[0]);
  if (code < 0x80) return 1;
  const size_t length = code >= 0xf0 ? 4 : code >= 0xe0 ? 3 : 2;
  if (code < 0xc2 || code > 0xf4 || length > text.size()) return 0;
  code &= 0x7fU >> length;
  for (size_t at = 1; at < length; ++at) {
    if ((text[at] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[at] & 0x3f);
  }
  const char32_t least = length == 4 ? 0x10000 : length == 3 ? 0x800 : 0x80;
  return code < least || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : length;
}

bool drives_the_screen(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x61c || (code >= 0x200b && code <= 0x200f) ||
         (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

// Zeros alone prove nothing: a log that was cut short while in use has a hole of them.
void require_text(std::string_view text) {
  const std::string_view sample = text.substr(0, kSampleBytes);
  const auto zeros = static_cast<size_t>(std::count(sample.begin(), sample.end(), '\0'));
  const auto controls = static_cast<size_t>(std::count_if(sample.begin(), sample.end(), is_odd_control));
  const bool is_blank = zeros > 0 && text.find_first_not_of('\0') == std::string_view::npos;
  constexpr std::array<std::string_view, 6> kSignatures = {"\177ELF", "\x1f\x8b", "PK\x03\x04",
                                                           "\x89PNG", "%PDF-",    "\x28\xb5\x2f\xfd"};
  const bool is_signed = std::any_of(kSignatures.begin(), kSignatures.end(),
                                     [&](std::string_view signature) { return sample.starts_with(signature); });
  if (is_blank || is_signed || (controls > 2 && controls * 32 > sample.size() - zeros)) {
    throw Error(
        "it is a binary file, but a log is text\n  fix: unpack it if it is compressed, or give the build's output");
  }
}

std::string presentable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    char32_t code = 0;
    const size_t length = read_utf8(text, code);
    if (code == '\t') {
      shown += ' ';
    } else {
      shown += length == 0 || drives_the_screen(code) ? "\xef\xbf\xbd" : text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return shown;
}

}  // namespace opsmith::explain
