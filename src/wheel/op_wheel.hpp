// An op's folder as a wheel, in the layout that build/installed.hpp reads.
#pragma once

#include <filesystem>

#include "build/installed.hpp"
#include "build/observer.hpp"
#include "resolve/architecture_list.hpp"

namespace opsmith {

struct OpWheelRequest {
  std::filesystem::path out;
  std::filesystem::path python;  // which packs it
  ArchitectureList architectures{};
  Platform platform = host_platform();
  bool cpu_only = false;
  bool with_sources = true;
};

struct OpWheel {
  std::filesystem::path file{};  // it arrives whole or not at all
  InstalledOp record{};
  size_t sources = 0;
};

OpWheel make_op_wheel(const Folders& folders, const Manifest& op, const OpWheelRequest& request,
                      const Observer& observer);

}  // namespace opsmith
