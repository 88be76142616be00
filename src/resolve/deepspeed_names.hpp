// DeepSpeed's names for our ops, and its DS_BUILD_ switches.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

inline constexpr std::string_view kSwitchPrefix = "DS_BUILD_";

// Our name for one of DeepSpeed's. Any other name comes back as it is.
std::string own_op_name(const std::string& name);

struct OpSelection {
  std::vector<std::string> ops{};
  std::vector<std::string> notes{};
};

// Those of `ops` that the switches ask for, by the rules in docs/building.md. `switches` are the variables whose names
// start with kSwitchPrefix. Throws Error for a value other than 0 or 1.
OpSelection select_ops(const std::vector<std::string>& ops, const std::map<std::string, std::string>& switches);

}  // namespace opsmith
