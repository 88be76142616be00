#include "cli/mask.hpp"

#include <algorithm>
#include <cctype>
#include <string_view>

namespace opsmith::cli {
namespace {

bool is_letter_at(const std::string& text, size_t index) {
  return index < text.size() && std::isalpha(static_cast<unsigned char>(text[index])) != 0;
}

// Leaves alone a longer word that holds it, as "sysroot" holds "root".
void replace_word(std::string& text, const std::string& word, std::string_view replacement) {
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (is_letter_at(text, at - 1) || is_letter_at(text, at + word.size())) continue;
    text.replace(at, word.size(), replacement);
    at += replacement.size() - 1;
  }
}

std::vector<std::string> longest_first(std::vector<std::string> words) {
  std::sort(words.begin(), words.end(), [](const std::string& one, const std::string& other) {
    return one.size() != other.size() ? one.size() > other.size() : one < other;
  });
  words.erase(std::unique(words.begin(), words.end()), words.end());
  return words;
}

}  // namespace

std::string masked(std::string text, const User& user) {
  for (std::string home : longest_first(user.homes)) {
    home.erase(home.find_last_not_of("/\\") + 1);
    if (!home.empty()) replace_word(text, home, "~");
  }
  for (const std::string& name : longest_first(user.names)) replace_word(text, name, "<user>");
  return text;
}

}  // namespace opsmith::cli
