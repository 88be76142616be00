// Text with a name and a value on each line, as /proc, /sys, /etc/os-release and many tools give it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace opsmith {

// Empty if it is missing, unreadable or not a plain file.
std::string read_if_there(const std::filesystem::path& file);

// The rest of the first line that starts with `name` and then blanks, ':' or '='. Nothing if there is no such line.
std::optional<std::string> field_of(std::string_view text, std::string_view name);

// The digits that `text` starts with.
std::optional<uint64_t> leading_number(std::string_view text);

// The first line that is not blank, without the blanks around it.
std::string first_line_of(std::string_view text);

}  // namespace opsmith
