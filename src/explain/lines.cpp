#include "explain/lines.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace opsmith::explain {
namespace {

constexpr size_t kLongWord = 20;

size_t width_of(std::string_view line) {
  return static_cast<size_t>(std::count_if(line.begin(), line.end(), [](char byte) { return (byte & 0xc0) != 0x80; }));
}

// pip's indentation and Markdown's quoting, which each piece of a wrapped line may have.
size_t margin_of(std::string_view line) { return std::min(line.find_first_not_of(" >"), line.size()); }

bool begins_message(std::string_view word) {
  return word.ends_with("Error:") || word.ends_with("Exception:") || word == "FAILED:" || word == "Traceback" ||
         word == "File" || word == "ERROR:" || word == "[WARNING]";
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
      char* out = line_.data() + size_;
      while (at < limit && static_cast<unsigned char>(text[at]) >= ' ') *out++ = text[at++];
      size_ = static_cast<size_t>(out - line_.data());
      if (size_ == kLongestPiece) flush();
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

void LineSplitter::flush() {
  if (size_ > 0) sink_({line_.data(), size_}, number_);
  size_ = 0;
}

// Unwrapped lines thin out towards the longest. Wrapped ones pile up there.
Wrapping guess_wrapping(std::string_view sample) {
  std::map<size_t, std::set<size_t>> lines_by_width;
  LineSplitter splitter([&](std::string_view line, uint64_t) {
    const size_t width = width_of(line);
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
  if (full + nearly_full < (is_usual ? 1U : 6U)) return {};
  return {width, nearly_full * 2 > full};
}

bool Unwrapper::continues(std::string_view line) const {
  const size_t margin = margin_of(line);
  const std::string_view word = line.substr(margin, line.find(' ', margin) - margin);
  if (held_.size() > LineSplitter::kLongestPiece || last_width_ > wrapping_.width || begins_message(word)) return false;
  if (last_width_ + 1 >= wrapping_.width) return true;
  return wrapping_.at_words && margin <= margin_of(held_) && last_width_ + 1 + width_of(word) > wrapping_.width;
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
