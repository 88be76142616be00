// Lists of GPU architectures as people type them, in the spellings of torch, nvcc and CMake.
#pragma once

#include <string_view>
#include <vector>

#include "resolve/architecture.hpp"

namespace opsmith {

struct ArchitectureList {
  std::vector<Architecture> listed{};  // sorted, with no repeats
  bool native = false;                 // also this machine's GPUs
  bool all = false;                    // also all that the toolkit has

  bool empty() const { return listed.empty() && !native && !all; }
};

// Reads "7.5;9.0a", "8.6 9.0+PTX", "sm_90,compute_75", "Ampere" or "native". Throws Error for an item that it cannot
// read.
ArchitectureList parse_architecture_list(std::string_view text);

}  // namespace opsmith
