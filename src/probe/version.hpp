#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace opsmith {

// Parts that a version does not spell are 0.
struct Version {
  int major = 0;
  int minor = 0;
  int patch = 0;

  friend auto operator<=>(const Version&, const Version&) = default;
};

// Reads the numbers that start "12.2.0", "580.65.06", "V12.8.93" or "2.11.0a0+cu130". Nothing if there are none.
std::optional<Version> parse_version(std::string_view text);

// "12.2.0"
std::string name_of(const Version& version);

}  // namespace opsmith
