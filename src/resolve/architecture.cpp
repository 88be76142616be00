#include "resolve/architecture.hpp"

#include <algorithm>
#include <tuple>

#include "base/text.hpp"

namespace opsmith {

std::optional<int> parse_capability(std::string_view text) {
  std::string digits(text);
  if (digits.size() >= 3 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);
  const std::optional<int> capability = parse_count(digits);
  // Outside this range lie slips such as "12" for 12.0.
  return capability && *capability >= 30 && *capability < 300 ? capability : std::nullopt;
}

void sort_and_merge(std::vector<Architecture>& architectures) {
  std::sort(architectures.begin(), architectures.end(), [](const Architecture& one, const Architecture& other) {
    return std::tie(one.capability, one.suffix, one.ptx) < std::tie(other.capability, other.suffix, other.ptx);
  });
  architectures.erase(std::unique(architectures.begin(), architectures.end()), architectures.end());
}

std::string name_of(const Architecture& architecture) {
  std::string name = (architecture.ptx ? "compute_" : "sm_") + std::to_string(architecture.capability);
  if (architecture.suffix != '\0') name += architecture.suffix;
  return name;
}

std::vector<std::string> names_of(const std::vector<Architecture>& architectures) {
  std::vector<std::string> names;
  names.reserve(architectures.size());
  for (const Architecture& architecture : architectures) names.push_back(name_of(architecture));
  return names;
}

bool runs_on(const Architecture& code, int gpu_capability) {
  if (code.capability == gpu_capability) return true;
  if (code.capability > gpu_capability || code.suffix == 'a') return false;
  if (code.ptx && code.suffix == '\0') return true;
  // Machine code carries over to later minor versions, but not to or from the Jetson parts.
  const auto is_jetson = [](int capability) { return capability == 72 || capability == 87 || capability == 101; };
  return code.capability / 10 == gpu_capability / 10 && !is_jetson(code.capability) && !is_jetson(gpu_capability);
}

}  // namespace opsmith
