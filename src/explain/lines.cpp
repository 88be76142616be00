#include "explain/lines.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "explain/automaton.hpp"

namespace opsmith::explain {
namespace {

constexpr size_t kLongWord = 20;

size_t width_of(std::string_view line) {
  uint32_t width = 0;
  for (const char byte : line) width += (byte & 0xc0) != 0x80;
  return width;
}

// pip's indentation and Markdown's quoting, which each piece of a wrapped line may have.
size_t margin_of(std::string_view line) { return std::min(line.find_first_not_of(" >"), line.size()); }

// Eight bytes at a time, while none of them is below a space.
size_t copy_until_control(std::string_view text, char* out) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  size_t at = 0;
  for (uint64_t bytes = 0; at + sizeof bytes <= text.size(); at += sizeof bytes) {
    std::memcpy(&bytes, text.data() + at, sizeof bytes);
    if (((bytes - kOnes * ' ') & ~bytes & kOnes * 0x80) != 0) break;
    std::memcpy(out + at, &bytes, sizeof bytes);
  }
  for (; at < text.size() && static_cast<unsigned char>(text[at]) >= ' '; ++at) out[at] = text[at];
  return at;
}

bool begins_message(std::string_view word) {
  const bool is_place =
      word.size() > 8 && word.back() == ':' && is_digit(word[word.size() - (word.ends_with("):") ? 3 : 2)]);
  if (is_place || word == "ptxas" || word == "nvcc" || word.starts_with("warnings.warn(")) return true;
  return word.ends_with("Error:") || word.ends_with("Exception:") || word == "FAILED:" || word == "Traceback" ||
         word == "File" || word == "ERROR:" || word == "[WARNING]";
}

// Tools begin a line with a path, a capital or a name and a colon, and setuptools with "running" or the like.
bool resumes_sentence(std::string_view line) {
  line.remove_prefix(margin_of(line));
  const std::string_view word = line.substr(0, line.find(' '));
  if (word.empty() || word.ends_with("ing") || word.find_first_of(":/=(") < word.size() - 1 || word.back() == ':')
    return false;
  return (word[0] >= 'a' && word[0] <= 'z') || word[0] == '"' || word[0] == '\'' || word[0] == '-' ||
         word.starts_with("‘");
}

}  // namespace

void LineSplitter::add(std::string_view text) {
  if (line_end_ == 0) {
    const bool has_only_returns =
        text.find('\n') == std::string_view::npos && text.find('\r') != std::string_view::npos;
    line_end_ = has_only_returns ? '\r' : '\n';
  }
  for (size_t at = 0; at < text.size();) {
    if (escape_ == Escape::kNone) {
      const size_t limit = std::min(text.size(), at + kLongestPiece - size_);
      const size_t count = copy_until_control(text.substr(at, limit - at), line_.data() + size_);
      size_ += count;
      at += count;
      if (size_ == kLongestPiece) cut();
      if (at == limit) continue;
    }
    add_special(text[at++]);
  }
}

void LineSplitter::add_special(char byte) {
  if (byte == '\n' || byte == '\r') {
    flush();
    number_ += byte == line_end_;
    escape_ = Escape::kNone;
  } else if (byte == '\x1b') {
    escape_ = Escape::kBegun;
  } else if (escape_ == Escape::kBegun) {
    if (byte >= ' ' && byte <= '/') return;
    escape_ = byte == '[' ? Escape::kControl : byte == ']' ? Escape::kCommand : Escape::kNone;
  } else if (escape_ == Escape::kControl) {
    if (byte >= '@') escape_ = Escape::kNone;
  } else if (escape_ == Escape::kCommand) {
    if (byte == '\a') escape_ = Escape::kNone;
  } else if (byte == '\t') {
    line_[size_++] = byte;
  }
}

void LineSplitter::cut() {
  constexpr size_t kOverlap = 1024;
  flush();
  std::copy(line_.end() - kOverlap, line_.end(), line_.begin());
  size_ = kOverlap;
}

void LineSplitter::flush() {
  if (size_ > 0) sink_({line_.data(), size_}, number_);
  size_ = 0;
}

// Unwrapped lines thin out towards the longest. Wrapped ones pile up there.
Wrapping guess_wrapping(std::string_view sample) {
  std::map<size_t, std::set<size_t>> lines_by_width;
  std::map<size_t, size_t> broken_sentences;  // by the width of the first part
  size_t previous_width = 0;
  LineSplitter splitter([&](std::string_view line, uint64_t) {
    const size_t width = width_of(line);
    broken_sentences[previous_width] += resumes_sentence(line);
    previous_width = width;
    if (width > kLongWord) lines_by_width[width].insert(std::hash<std::string_view>()(line));
  });
  splitter.add(sample);
  splitter.finish();
  if (lines_by_width.empty()) return {};
  const size_t width = lines_by_width.rbegin()->first;
  if (width < 50 || width > 250) return {};

  const size_t full = lines_by_width[width].size() + lines_by_width[width - 1].size();
  size_t nearly_full = 0;
  for (size_t gap = 2; gap < kLongWord; ++gap) nearly_full += lines_by_width[width - gap].size();
  const bool is_usual = width % 20 == 0 || width % 20 == 19 || width == 72 || width == 132;
  size_t broken = 0;
  for (size_t gap = 2; gap < 2 * kLongWord; ++gap) broken += broken_sentences[width - gap];
  if (broken >= 3) return {width, true};
  if (full + nearly_full < (is_usual ? 1U : 6U)) return {};
  return {width, nearly_full * 2 > full};
}

bool Unwrapper::continues(std::string_view line) const {
  if (!wrapping_.at_words && last_width_ + 1 < wrapping_.width) return false;
  const size_t margin = margin_of(line);
  const std::string_view word = line.substr(margin, line.find(' ', margin) - margin);
  if (held_.size() > LineSplitter::kLongestPiece || last_width_ > wrapping_.width) return false;
  if (last_width_ == wrapping_.width && held_.find(' ') == std::string::npos) return true;  // in the middle of a path
  if (begins_message(word)) return false;
  if (last_width_ + 1 >= wrapping_.width) return true;
  return margin <= margin_of(held_) && last_width_ + 1 + width_of(word) > wrapping_.width;
}

void Unwrapper::add(std::string_view line, uint64_t number) {
  if (wrapping_.width == 0) {
    sink_(line, number);
    return;
  }
  if (!held_.empty() && number == last_number_ + 1 && continues(line)) {
    const size_t margin = margin_of(line);
    const bool is_cut_word = last_width_ == wrapping_.width && !wrapping_.at_words && (margin != 1 || line[0] != ' ');
    if (!is_cut_word) held_ += ' ';
    held_ += line.substr(margin);
  } else {
    finish();
    if (line.size() < kLongWord) {
      sink_(line, number);
      return;
    }
    held_ = line;
    first_number_ = number;
  }
  last_number_ = number;
  last_width_ = width_of(line);
}

void Unwrapper::finish() {
  if (!held_.empty()) sink_(held_, first_number_);
  held_.clear();
}

}  // namespace opsmith::explain
