// From the log of a build or an import to why it failed, and the fix. It streams, in linear time and fixed memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith::explain {

// The answers that are not causes.
constexpr std::string_view kNothingFailed = "none";
constexpr std::string_view kInconclusive = "inconclusive";
constexpr std::string_view kCauseNotInLog = "cause-not-in-log";
constexpr std::string_view kUnknownCause = "unknown";

constexpr uint64_t kLargestLog = uint64_t{2} << 30;

enum class Run { kMayHavePassed, kFailed };

struct Evidence {
  uint64_t line = 0;
  std::string text;
};

// Its texts are valid UTF-8, with no control characters.
struct Explanation {
  std::string cause;
  bool is_sure = true;  // false if the message can also mean something else
  std::string summary;
  std::vector<Evidence> evidence{};
  std::string fix;
};

// Fills the buffer and returns the count, which is less than its size only at the end.
using Source = std::function<size_t(std::span<char>)>;

// These throw Error for what is binary, unreadable or larger than `limit`.
Explanation explain_stream(const Source& source, Run run, uint64_t limit = kLargestLog);
Explanation explain_file(const std::filesystem::path& file, Run run);
Explanation explain_text(std::string_view bytes, Run run);

// For people, with no newline at the end.
std::string describe(const Explanation& explanation);

// The message of one of our own failed builds, followed by the cause and the fix if a rule fits the compiler's output.
std::string with_explanation(const std::string& message);

}  // namespace opsmith::explain
