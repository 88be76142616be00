// Made-up tools and GPUs for the resolver's tests.
#pragma once

#include <string>
#include <vector>

#include "base/text.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

inline std::string spelled(const std::vector<Architecture>& code) { return join(names_of(code), " "); }

inline GpuTarget one_gpu(int capability, int driver_version) {
  return {.gpus = {{"card", capability}}, .driver_version = driver_version};
}

inline GpuTarget listed(const char* list, int min_capability = 0) {
  return target_list(parse_architecture_list(list), {}, min_capability);
}

}  // namespace opsmith
