#include "base/decoder.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace opsmith {
namespace {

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

}  // namespace

std::string_view Decoder::decode(std::string_view block) {
  if (encoding_ == Encoding::kUndecided) return begin(block);
  if (encoding_ == Encoding::kBytes) return block;
  const size_t end = mode_ == Mode::kStrict ? block.size() : end_of_utf16(block, encoding_ == Encoding::kBigEndian);
  from_utf16(block.substr(0, end));
  if (end < block.size()) encoding_ = Encoding::kBytes;
  return text_.append(block.substr(end));
}

std::string_view Decoder::begin(std::string_view block) {
  encoding_ = Encoding::kBytes;
  const bool begins_with_ascii = block.size() > 1 && (block[0] == '\0') != (block[1] == '\0');
  if (block.starts_with("\xff\xfe") || (begins_with_ascii && block[1] == '\0')) encoding_ = Encoding::kLittleEndian;
  if (block.starts_with("\xfe\xff") || (begins_with_ascii && block[0] == '\0')) encoding_ = Encoding::kBigEndian;
  std::string_view text = decode(block);
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  return text;
}

void Decoder::from_utf16(std::string_view block) {
  text_.resize(block.size() * 2);
  char* out = text_.data();
  const size_t high = encoding_ == Encoding::kBigEndian ? 0 : 1;
  for (size_t at = 0; at + 1 < block.size(); at += 2) {
    const auto unit = static_cast<char32_t>(static_cast<unsigned char>(block[at + high]) << 8 |
                                            static_cast<unsigned char>(block[at + 1 - high]));
    const char32_t first = std::exchange(high_surrogate_, 0);
    const bool is_low_surrogate = (unit & 0xfc00) == 0xdc00;
    if (is_low_surrogate != (first != 0)) require(false);
    if (unit < 0x80) {
      *out++ = static_cast<char>(unit);
      line_ += unit == '\n';
    } else if ((unit & 0xfc00) == 0xd800) {
      high_surrogate_ = unit;
    } else if (!is_low_surrogate) {
      out = put_utf8(out, unit);
    } else if (first != 0) {
      out = put_utf8(out, 0x10000 + ((first & 0x3ff) << 10 | (unit & 0x3ff)));
    }
  }
  require(block.size() % 2 == 0);
  text_.resize(static_cast<size_t>(out - text_.data()));
}

void Decoder::require(bool is_sound) const {
  if (is_sound || mode_ == Mode::kLenient) return;
  throw Error("line " + std::to_string(line_) + " is broken UTF-16\n  fix: save the file as UTF-8");
}

std::string decode_text(std::string_view bytes) {
  Decoder decoder(Decoder::Mode::kStrict);
  const std::string_view utf8 = decoder.decode(bytes);
  decoder.finish();
  std::string text;
  for (size_t at = 0; at < utf8.size(); ++at) {
    if (!utf8.substr(at).starts_with("\r\n")) text += utf8[at] == '\r' ? '\n' : utf8[at];
  }
  return text;
}

}  // namespace opsmith
