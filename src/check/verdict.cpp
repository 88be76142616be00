#include "check/verdict.hpp"

#include <string_view>

#include "base/error.hpp"
#include "base/text.hpp"
#include "check/element.hpp"
#include "os/crash.hpp"

namespace opsmith::check {
namespace {

constexpr std::string_view kErrorMark = "error: ";

std::string one_line(std::string_view text) {
  std::vector<std::string> lines = split(text, "\r\n");
  for (std::string& line : lines) line.erase(0, line.find_first_not_of(" \t"));
  return printable(join(lines, "; "));
}

// The op may have printed before it, and the message may hold the mark again.
std::string reported_error(const std::string& output) {
  size_t at = ("\n" + output).rfind("\n" + std::string(kErrorMark));
  if (at == std::string::npos) at = output.find(kErrorMark);
  return at == std::string::npos ? "" : one_line(output.substr(at + kErrorMark.size()));
}

std::string sum_up(const Finished& child) {
  if (child.status == 0 && child.output.find(kPassed) != std::string::npos) return "";
  if (std::string error = reported_error(child.output); child.status == 1 && !error.empty()) return error;
  const std::vector<std::string> lines = split(child.output, "\r\n");
  const std::string last_words = lines.empty() || lines.back() == kPassed ? "" : ": " + one_line(lines.back());
  if (const std::string cause = crash_cause(child.status); !cause.empty()) return "crashed with " + cause + last_words;
  return "the op ended the process with status " + std::to_string(child.status) + last_words;
}

}  // namespace

std::string verdict_of(const Command& command, std::chrono::milliseconds timeout) try {
  ProcessGroup group;
  group.start(0, command);
  if (const std::optional<Finished> child = group.wait_for_any(timeout)) return sum_up(*child);
  return "did not finish in " + show(std::chrono::duration<double>(timeout).count()) + " s";
} catch (const Error& error) {
  return one_line(error.what());
}

}  // namespace opsmith::check
