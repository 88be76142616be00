#include "resolve/feature_cap.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace opsmith {

int feature_cap(const std::string& value, const GpuTarget& target) {
  if (value.empty()) return 0;
  std::vector<std::string> names;
  for (const int cap : {75, 80, 86, 89, 90}) {
    if (value != names.emplace_back(name_of(Architecture{cap}))) continue;
    const auto is_newer = [&](const auto& item) { return item.capability > cap; };
    const bool holds_back = target.all_from || std::ranges::any_of(target.gpus, is_newer) ||
                            std::ranges::any_of(target.architectures, is_newer);
    return holds_back ? cap : 0;
  }
  throw Error(std::string(kFeatureCapVariable) + " is \"" + printable(value) + "\"\n  fix: set it to one of " +
              join(names, ", ") + ", or unset it");
}

}  // namespace opsmith
