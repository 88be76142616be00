#include "explain/automaton.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"

namespace opsmith::explain {
namespace {

// Spaces and quotes, then the bytes that make typographic ones in UTF-8, Windows-1252 and GBK. Other letters lose these
// bytes too, which does no harm, since they lose them in phrases as in logs.
constexpr std::string_view kIgnoredBytes =
    " \t'\"`\xc2\xe2\x80\x98\x99\x9c\x9d\x9e\xab\xbb\xa0\xff\x84\x91\x92\x93\x94\xa1\xb0\xb1\xef\xbc";

uint8_t folded(uint8_t byte) {
  if (byte >= 'A' && byte <= 'Z') return byte | 0x20;
  if (byte == 0x9a) return ':';  // what is left of the full-width colon
  return byte == '\\' ? '/' : byte;
}

}  // namespace

Automaton::Automaton(const std::vector<Phrase>& phrases) : first_ending_(1), endings_(1) {
  choose_symbols(phrases);
  size_t most_states = 1;
  for (const Phrase& phrase : phrases) most_states += phrase.text.size();
  next_.reserve(most_states * width_);
  next_.resize(width_);
  for (const Phrase& phrase : phrases) insert(phrase);
  lay_out(add_fallbacks());
}

// Each step waits for a load that the last one chose, so several stretches are walked side by side. All but the first
// start from a guess. A state depends on the last few bytes only, so walking each again soon meets the guess's path.
Automaton::State Automaton::walk(std::string_view text, State state, std::vector<State>& states) const {
  constexpr size_t kStretches = 8;
  const size_t length = text.size() / kStretches;
  states.resize(text.size());
  State* const out = states.data();
  const State* const next = next_.data();
  const size_t count = first_ending_.size();
  const auto step = [&](State from, size_t at) { return next[symbol_of(text[at]) * count + from]; };

  std::array<State, kStretches> ends{state};
  for (size_t at = 0; at < length; ++at) {
    for (size_t stretch = 0; stretch < kStretches; ++stretch) {
      out[stretch * length + at] = ends[stretch] = step(ends[stretch], stretch * length + at);
    }
  }
  for (size_t end = length; length > 0 && end < kStretches * length; end += length) {
    for (size_t at = end; at < end + length && out[at] != step(out[at - 1], at); ++at) out[at] = step(out[at - 1], at);
  }
  if (length > 0) state = out[kStretches * length - 1];
  for (size_t at = kStretches * length; at < text.size(); ++at) out[at] = state = step(state, at);
  return state;
}

void Automaton::choose_symbols(const std::vector<Phrase>& phrases) {
  constexpr uint8_t kUnused = 1;
  symbols_.fill(kUnused);
  for (const char byte : kIgnoredBytes) symbols_[static_cast<uint8_t>(byte)] = kIgnored;
  width_ = 2;
  for (const Phrase& phrase : phrases) {
    for (const char byte : phrase.text) {
      uint8_t& symbol = symbols_[folded(static_cast<uint8_t>(byte))];
      if (symbol == kUnused) symbol = static_cast<uint8_t>(width_++);
    }
  }
  for (size_t byte = 0; byte < symbols_.size(); ++byte) symbols_[byte] = symbols_[folded(static_cast<uint8_t>(byte))];
}

void Automaton::insert(const Phrase& phrase) {
  std::string_view text = phrase.text;
  const bool begins_word = text.starts_with('~');
  if (begins_word) text.remove_prefix(1);
  const bool ends_word = text.ends_with('~');
  if (ends_word) text.remove_suffix(1);

  size_t state = 0;
  size_t length = 0;
  for (const char byte : text) {
    const uint8_t symbol = symbol_of(byte);
    if (symbol == kIgnored) continue;
    ++length;
    if (next_[state * width_ + symbol] == 0) {
      next_[state * width_ + symbol] = static_cast<State>(first_ending_.size());
      first_ending_.push_back(0);
      next_.resize(next_.size() + width_);
    }
    state = next_[state * width_ + symbol];
  }
  if (length == 0 || length >= kLongestPhrase) throw Error("the phrase \"" + phrase.text + "\" is empty or too long");
  constexpr size_t kMost = std::numeric_limits<State>::max();
  if (first_ending_.size() > kMost || endings_.size() > kMost) throw Error("the rules have too many phrases");
  endings_.push_back({phrase.term, first_ending_[state], static_cast<uint8_t>(length), begins_word, ends_word});
  first_ending_[state] = static_cast<uint16_t>(endings_.size() - 1);
}

// Where the tree has no branch, a state does as its longest proper suffix does. Breadth first, so that is done by then.
std::vector<Automaton::State> Automaton::add_fallbacks() {
  std::vector<State> suffixes(first_ending_.size());
  std::vector<State> queue{0};
  for (size_t done = 0; done < queue.size(); ++done) {
    const State state = queue[done];
    State* row = &next_[state * width_];
    const State* suffix_row = &next_[suffixes[state] * width_];
    row[kIgnored] = state;
    for (size_t symbol = kIgnored + 1; symbol < width_; ++symbol) {
      const State child = row[symbol];
      if (child == 0) {
        row[symbol] = suffix_row[symbol];
        continue;
      }
      suffixes[child] = state == 0 ? State{0} : suffix_row[symbol];
      const uint16_t inherited = first_ending_[suffixes[child]];
      uint32_t last = first_ending_[child];
      while (last != 0 && endings_[last].next != 0) last = endings_[last].next;
      if (last == 0) {
        first_ending_[child] = inherited;
      } else {
        endings_[last].next = inherited;
      }
      queue.push_back(child);
    }
  }
  return queue;
}

// Text keeps to the shallow states, so these lie together where the processor's first cache can hold them.
void Automaton::lay_out(std::vector<State> order) {
  const auto has_no_ending = [this](State state) { return first_ending_[state] == 0; };
  first_with_ending_ =
      static_cast<State>(std::stable_partition(order.begin(), order.end(), has_no_ending) - order.begin());
  std::vector<State> places(order.size());
  for (size_t place = 0; place < order.size(); ++place) places[order[place]] = static_cast<State>(place);
  std::vector<State> next(next_.size());
  std::vector<uint16_t> first_ending(order.size());
  for (size_t place = 0; place < order.size(); ++place) {
    first_ending[place] = first_ending_[order[place]];
    const State* row = &next_[order[place] * width_];
    for (size_t symbol = 0; symbol < width_; ++symbol) next[symbol * order.size() + place] = places[row[symbol]];
  }
  next_ = std::move(next);
  first_ending_ = std::move(first_ending);
}

}  // namespace opsmith::explain
