#include "explain/decoder.hpp"

#include <algorithm>
#include <array>

#include "os/error.hpp"

namespace opsmith::explain {
namespace {

constexpr size_t kSampleBytes = 8192;

bool is_odd_control(char byte) { return (byte > 0 && byte < '\a') || (byte > '\x0f' && byte < ' ' && byte != '\x1b'); }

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

// Of the bytes at even or at odd offsets, most are zero.
bool has_zeros_at(std::string_view sample, size_t parity) {
  size_t zeros = 0;
  for (size_t at = parity; at < sample.size(); at += 2) zeros += sample[at] == '\0' && sample[at ^ 1] != '\0';
  return zeros * 4 > sample.size();
}

// Where 8-bit text begins, or else the block's size. Only CJK has ASCII in both bytes of a unit, and hardly ever for
// long; and a UTF-16 log that ends in a line feed has a zero beside it.
size_t end_of_utf16(std::string_view block, bool is_big_endian) {
  constexpr size_t kSureRun = 24;
  constexpr size_t kSureLastLine = 4;
  size_t run = 0;
  size_t at = 0;
  for (; at < block.size() && run < kSureRun; ++at) {
    const char byte = block[at];
    const bool is_ascii =
        (byte >= ' ' && byte <= '~') || byte == '\n' || byte == '\r' || byte == '\t' || byte == '\x1b';
    run = is_ascii ? run + 1 : 0;
  }
  if (run < kSureRun && !(run >= kSureLastLine && block.ends_with('\n'))) return block.size();
  // The 8-bit text may begin with other letters, so go back to the last unit that has a zero.
  const size_t zero = block.rfind('\0', at - 1);
  return zero == std::string_view::npos ? 0 : std::min(zero + (is_big_endian ? 2 : 1), block.size());
}

char* put_utf8(char* out, char32_t code) {
  const int trailing = (code >= 0x800) + (code >= 0x10000) + 1;
  *out++ = static_cast<char>(0xff80 >> trailing | code >> 6 * trailing);
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6)
    *out++ = static_cast<char>(0x80 | (code >> shift & 0x3f));
  return out;
}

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

std::string_view Decoder::decode(std::string_view block) {
  if (encoding_ == Encoding::kUndecided) return begin(block);
  if (encoding_ == Encoding::kBytes) return block;
  const size_t end = end_of_utf16(block, encoding_ == Encoding::kBigEndian);
  const std::string_view text = from_utf16(block.substr(0, end));
  if (end == block.size()) return text;
  encoding_ = Encoding::kBytes;
  text_.resize(text.size());
  return text_.append(block.substr(end));
}

std::string_view Decoder::begin(std::string_view block) {
  const std::string_view sample = block.substr(0, std::min(block.size() & ~size_t{1}, kSampleBytes));
  if (block.starts_with("\xff\xfe") || has_zeros_at(sample, 1)) {
    encoding_ = Encoding::kLittleEndian;
  } else {
    encoding_ = block.starts_with("\xfe\xff") || has_zeros_at(sample, 0) ? Encoding::kBigEndian : Encoding::kBytes;
  }
  // Two letters of plain text make one unit with no zero in it, so a file that mixes the two is read as bytes.
  const bool has_mark = block.starts_with("\xff\xfe") || block.starts_with("\xfe\xff");
  if (!has_mark && sample.substr(0, 4).find('\0') == std::string_view::npos) encoding_ = Encoding::kBytes;
  std::string_view text = decode(block);
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  require_text(text);
  return text;
}

std::string_view Decoder::from_utf16(std::string_view block) {
  text_.resize(block.size() * 2);
  char* out = text_.data();
  const size_t high = encoding_ == Encoding::kBigEndian ? 0 : 1;
  for (size_t at = 0; at + 1 < block.size(); at += 2) {
    const auto unit = static_cast<char32_t>(static_cast<unsigned char>(block[at + high]) << 8 |
                                            static_cast<unsigned char>(block[at + 1 - high]));
    if (unit < 0x80) {
      *out++ = static_cast<char>(unit);
    } else if ((unit & 0xfc00) == 0xd800) {
      high_surrogate_ = unit;
    } else {
      out = put_utf8(out,
                     (unit & 0xfc00) == 0xdc00 ? 0x10000 + ((high_surrogate_ & 0x3ff) << 10 | (unit & 0x3ff)) : unit);
    }
  }
  return {text_.data(), static_cast<size_t>(out - text_.data())};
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
