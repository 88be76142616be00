// All that the program prints goes through here, so that control characters in names and logs stay text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opsmith::cli {

using Rows = std::vector<std::vector<std::string>>;

// Lines whose columns align, with no newline after the last.
std::string as_table(const Rows& rows);

// Results go to standard output, and the rest to standard error. Each adds a newline.
void print_result(std::string_view text);
void print_table(const Rows& rows);
void print_progress(std::string_view text);
void print_error(std::string_view text);

}  // namespace opsmith::cli
