// Finds many phrases in one pass over a text (Aho and Corasick's method), whatever their case, spacing and quotes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith::explain {

// A "~" at either end of the text says that a word must begin or end there.
struct Phrase {
  std::string text;
  uint32_t term;  // what to report for it
};

struct Span {
  size_t begin = 0;
  size_t end = 0;
};

constexpr bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
constexpr bool is_word_letter(char letter) {
  return is_digit(letter) || letter == '_' || ((letter | 0x20) >= 'a' && (letter | 0x20) <= 'z');
}

class Automaton {
 public:
  using State = uint16_t;

  // Throws Error for a phrase that is empty or too long, or if there are too many.
  explicit Automaton(const std::vector<Phrase>& phrases);

  // Calls `found(term, span)` for each occurrence. Passing on the state that it returns lets a phrase run over a line
  // break; its span then begins at 0.
  template <typename Found>
  State scan(std::string_view text, State state, Found&& found) const {
    std::array<uint32_t, kLongestPhrase> offsets;  // of the latest bytes that count
    size_t counted = 0;
    const State* const next = next_.data();
    const size_t states = first_ending_.size();
    const uint16_t* const first_ending = first_ending_.data();
    for (size_t at = 0; at < text.size(); ++at) {
      const uint8_t symbol = symbols_[static_cast<uint8_t>(text[at])];
      offsets[counted % kLongestPhrase] = static_cast<uint32_t>(at);
      counted += symbol != kIgnored;
      state = (next + symbol * states)[state];
      if (first_ending[state] == 0 || symbol == kIgnored) continue;
      for (uint32_t index = first_ending[state]; index != 0; index = endings_[index].next) {
        const Ending& ending = endings_[index];
        if (ending.ends_word && at + 1 < text.size() && is_word_letter(text[at + 1])) continue;
        const bool is_whole = ending.length <= counted;
        const size_t begin = is_whole ? offsets[(counted - ending.length) % kLongestPhrase] : 0;
        if (ending.begins_word && (!is_whole || (begin > 0 && is_word_letter(text[begin - 1])))) continue;
        found(ending.term, Span{begin, at + 1});
      }
    }
    return state;
  }

 private:
  static constexpr size_t kLongestPhrase = 128;
  static constexpr uint8_t kIgnored = 0;

  struct Ending {
    uint32_t term;
    uint32_t next;  // another phrase that ends here, or 0
    uint8_t length;
    bool begins_word;
    bool ends_word;
  };

  void choose_symbols(const std::vector<Phrase>& phrases);
  void insert(const Phrase& phrase);
  std::vector<State> add_fallbacks();
  void lay_out(const std::vector<State>& order);

  std::array<uint8_t, 256> symbols_{};
  size_t width_ = 0;
  std::vector<State> next_;  // by state and symbol while it is built, then by symbol and state
  std::vector<uint16_t> first_ending_;
  std::vector<Ending> endings_;
};

}  // namespace opsmith::explain
