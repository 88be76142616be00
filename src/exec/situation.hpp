// All that bears on someone else's build: what was asked, and what the machine has.
#pragma once

#include <map>
#include <string>

#include "probe/machine.hpp"
#include "probe/windows_names.hpp"
#include "resolve/extension.hpp"

namespace opsmith {

using Variables = std::map<std::string, std::string>;

enum class CudaWish { kIfSensible, kRequired, kNone };

struct Situation {
  Machine machine{};
  TorchNeeds torch{};
  Variables inherited{};        // as inherited_variables gives them
  std::string architectures{};  // as typed after --arch
  CudaWish cuda = CudaWish::kIfSensible;
  bool makes_wheel = false;
};

}  // namespace opsmith
