// How Windows spells command lines and long paths. These are pure functions of UTF-8 text, so any system can test them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opsmith::windows {

// As a program's C runtime will read it back.
std::string quote_argument(std::string_view word);

// cmd has no escape for '%' on its command line, so lines for it name this variable, which must hold one.
inline constexpr const char* kPercentVariable = "OPSMITH_PERCENT";

struct Invocation {
  std::string program;
  std::string line;
  bool needs_percent_variable = false;
};

// `command` is a program's path, then its arguments; `shell` is the path of cmd.exe, which runs .bat and .cmd files.
// Every word stays text, except a single word after cmd's own /c or /k: that is a line for cmd, as after `sh -c`.
// Throws Error for what no line can carry.
Invocation invocation_of(const std::vector<std::string>& command, const std::string& shell);

// The folders of a list such as PATH, where quotes may guard a semicolon.
std::vector<std::string> split_folders(std::string_view list);

// A full path with backslashes, with and without the prefix that lifts the limit of 260 characters.
std::string with_long_prefix(const std::string& path);
std::string without_long_prefix(const std::string& path);

}  // namespace opsmith::windows
