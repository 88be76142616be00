#include "cli/output.hpp"

#include <algorithm>
#include <cstdio>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/console.hpp"
#include "os/environment.hpp"

namespace opsmith::cli {
namespace {

bool write_line(std::FILE* stream, const std::string& line) { return write_text(stream, line + "\n"); }

bool wants_colour(std::FILE* stream) {
  return environment_variable("NO_COLOR").empty() && environment_variable("TERM") != "dumb" && enable_colour(stream);
}

}  // namespace

void print_result(std::string_view text) {
  if (!write_line(stdout, printable(text))) throw Error("cannot write to standard output");
}

std::string as_table(const Rows& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::vector<std::string> lines;
  for (std::vector<std::string> row : rows) {
    for (size_t column = 0; column + 1 < row.size(); ++column) row[column].resize(widths[column], ' ');
    lines.push_back(join(row, "  "));
  }
  return join(lines, "\n");
}

void print_table(const Rows& rows) {
  if (!rows.empty()) print_result(as_table(rows));
}

void print_progress(std::string_view text) { write_line(stderr, printable(text)); }

void print_error(std::string_view text) {
  write_line(stderr, (wants_colour(stderr) ? "\x1b[1;31merror:\x1b[0m " : "error: ") + printable(text));
}

}  // namespace opsmith::cli
