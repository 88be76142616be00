#include "os/windows_words.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith::windows {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view kLongPrefix = R"(\\?\)";
constexpr std::string_view kLongSharePrefix = R"(\\?\UNC\)";
constexpr std::string_view kSharePrefix = R"(\\)";

// Backslashes are special only before a quote, the closing one included.
std::string in_quotes(std::string_view word, std::string_view inner_quote) {
  std::string quoted = "\"";
  size_t backslashes = 0;
  for (const char letter : word) {
    if (letter == '"') {
      quoted.append(backslashes, '\\').append(inner_quote);
    } else {
      quoted += letter;
    }
    backslashes = letter == '\\' ? backslashes + 1 : 0;
  }
  return quoted.append(backslashes, '\\') + "\"";
}

bool is_inert_to_cmd(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || (letter >= '0' && letter <= '9') ||
         std::string_view(R"(+-./:\_)").find(letter) != std::string_view::npos;
}

// cmd takes \" for the end of the quotes, so a quote is doubled instead, which C runtimes read as well.
std::string quote_for_cmd(const std::string& word) {
  if (word.find_first_of("\r\n") != std::string::npos) {
    throw Error("cmd and batch files cannot take an argument with a line break: " + word);
  }
  if (!word.empty() && std::all_of(word.begin(), word.end(), is_inert_to_cmd)) return word;
  std::string quoted;
  for (const char letter : in_quotes(word, R"("")")) {
    quoted += letter;
    if (letter == '%') quoted.append(kPercentVariable).append("%");
  }
  return quoted;
}

template <class Quote>
std::string line_of(Words words, Quote quote) {
  for (std::string& word : words) word = quote(word);
  return join(words, " ");
}

// /s has cmd drop the outer quotes and no others, /d skips the user's start-up commands, and /v:off leaves '!' as text.
Invocation through_cmd(const std::string& shell, const Words& switches, const std::string& line) {
  return {shell, "\"" + shell + "\" /d /v:off /s " + line_of(switches, quote_argument) + " \"" + line + "\"",
          line.find(kPercentVariable) != std::string::npos};
}

bool introduces_line(const std::string& word) { return upper_case(word) == "/C" || upper_case(word) == "/K"; }

}  // namespace

std::string quote_argument(std::string_view word) {
  // Some C runtimes expand wildcards that are not in quotes.
  const bool is_bare = !word.empty() && word.find_first_of(" \t\n\v\"*?") == std::string_view::npos;
  return is_bare ? std::string(word) : in_quotes(word, R"(\")");
}

Invocation invocation_of(const Words& command, const std::string& shell) {
  for (const std::string& word : command) {
    if (word.find('\0') != std::string::npos) throw Error("an argument cannot hold a null character");
  }
  Words words = command;
  std::replace(words[0].begin(), words[0].end(), '/', '\\');
  const std::string program = words[0];
  if (program.find('"') != std::string::npos) throw Error("a program's name cannot hold a quote: " + program);

  // Windows drops dots and spaces from the end of a name.
  std::string name = upper_case(program.substr(program.rfind('\\') + 1));
  name.erase(name.find_last_not_of(". ") + 1);
  if (name.ends_with(".BAT") || name.ends_with(".CMD"))
    return through_cmd(shell, {"/c"}, line_of(words, quote_for_cmd));

  words.erase(words.begin());
  if (const auto last = std::find_if(words.begin(), words.end(), introduces_line);
      name == "CMD.EXE" && last != words.end()) {
    const Words rest(last + 1, words.end());
    return through_cmd(program, Words(words.begin(), last + 1),
                       rest.size() == 1 ? rest[0] : line_of(rest, quote_for_cmd));
  }
  // The first word has no escapes.
  return {program, "\"" + program + "\"" + (words.empty() ? "" : " ") + line_of(words, quote_argument)};
}

Words split_folders(std::string_view list) {
  Words folders(1);
  bool is_quoted = false;
  for (const char letter : list) {
    if (letter == '"') {
      is_quoted = !is_quoted;
    } else if (letter == ';' && !is_quoted) {
      folders.emplace_back();
    } else {
      folders.back() += letter;
    }
  }
  std::erase(folders, "");
  return folders;
}

std::string with_long_prefix(const std::string& path) {
  if (path.starts_with(kLongPrefix) || path.starts_with(R"(\\.\)")) return path;
  if (path.starts_with(kSharePrefix)) return std::string(kLongSharePrefix) + path.substr(kSharePrefix.size());
  return std::string(kLongPrefix) + path;
}

std::string without_long_prefix(const std::string& path) {
  if (path.starts_with(kLongSharePrefix)) return std::string(kSharePrefix) + path.substr(kLongSharePrefix.size());
  const bool has_drive = path.starts_with(kLongPrefix) && path.find(':') == kLongPrefix.size() + 1;
  return has_drive ? path.substr(kLongPrefix.size()) : path;
}

}  // namespace opsmith::windows
