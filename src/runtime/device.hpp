// Devices, named as torch names them.
#pragma once

#include <string>
#include <string_view>

#include "opsmith/abi.h"

namespace opsmith::runtime {

inline constexpr OpsmithDevice kCpu = {OPSMITH_DEVICE_CPU, 0};

constexpr bool same_device(OpsmithDevice one, OpsmithDevice other) {
  return one.type == other.type && one.index == other.index;
}

// "cpu" or "cuda:1".
std::string device_name(OpsmithDevice device);

// Also takes "cuda" for "cuda:0". Throws CallError for any other text.
OpsmithDevice parse_device(std::string_view name);

}  // namespace opsmith::runtime
