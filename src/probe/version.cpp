#include "probe/version.hpp"

#include "base/text.hpp"

namespace opsmith {

std::optional<Version> parse_version(std::string_view text) {
  if (text.starts_with('v') || text.starts_with('V')) text.remove_prefix(1);
  Version version;
  for (int* part : {&version.major, &version.minor, &version.patch}) {
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
    const std::optional<int> value = parse_count(digits);
    if (!value) return part == &version.major || !digits.empty() ? std::nullopt : std::optional(version);
    *part = *value;
    text.remove_prefix(digits.size());
    if (!text.starts_with('.')) break;
    text.remove_prefix(1);
  }
  return version;
}

std::string name_of(const Version& version) {
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." + std::to_string(version.patch);
}

}  // namespace opsmith
