// GPU architectures: how people spell them, and which GPUs their code runs on.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

// One piece of GPU code in a library.
struct Architecture {
  int capability = 0;  // 10 * major + minor, as in sm_86
  char suffix = '\0';  // 'a' for that capability alone, 'f' for its family
  bool ptx = false;    // left for the driver to compile, rather than machine code

  friend bool operator==(const Architecture&, const Architecture&) = default;
};

// Reads "8.6" or "86" as 86.
std::optional<int> parse_capability(std::string_view text);

// Reads a list such as "7.5;9.0a", "8.6 9.0+PTX" or "sm_90,compute_75". The result is sorted and has no repeats.
// Throws Error for an item that it cannot read.
std::vector<Architecture> parse_architectures(std::string_view list);

// nvcc's spelling: "sm_90a" or "compute_75".
std::string name_of(const Architecture& architecture);
std::vector<std::string> names_of(const std::vector<Architecture>& architectures);

bool runs_on(const Architecture& code, int gpu_capability);

}  // namespace opsmith
