// Strings are UTF-8 on every system. These are the few operations on them that the standard library lacks.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

std::string to_utf8(const std::filesystem::path& path);
std::filesystem::path path_from_utf8(std::string_view text);

// Cuts at any of the separators and drops empty pieces.
std::vector<std::string> split(std::string_view text, std::string_view separators);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);

// Only ASCII letters change, whatever the locale.
std::string upper_case(std::string text);
std::string lower_case(std::string text);

// The value of a string of decimal digits, and nothing for any other string.
std::optional<int> parse_count(std::string_view text);

// The choice that `word` is most likely a slip for, or nothing if none is close.
std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& choices);

// Spells out control characters other than newline and tab, so that a file name cannot drive a terminal.
std::string printable(std::string_view text);

}  // namespace opsmith
