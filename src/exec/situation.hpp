// All that bears on someone else's build: what was asked, and what the machine has.
#pragma once

#include <map>
#include <string>

#include "probe/machine.hpp"
#include "resolve/extension.hpp"

namespace opsmith {

using Variables = std::map<std::string, std::string>;

// Empty if it is not there.
inline std::string value_of(const Variables& variables, const std::string& name) {
  const auto found = variables.find(name);
  return found == variables.end() ? "" : found->second;
}

enum class CudaWish { kIfSensible, kRequired, kNone };

struct Situation {
  Machine machine{};
  TorchNeeds torch{};
  Variables inherited{};
  std::string architectures{};  // as typed after --arch
  CudaWish cuda = CudaWish::kIfSensible;
};

}  // namespace opsmith
