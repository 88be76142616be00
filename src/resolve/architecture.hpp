// GPU architectures: their names, and which GPUs their code runs on.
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

// The items of a list that mean the same on any machine; architecture_list.hpp has the rest.
std::vector<Architecture> parse_architectures(std::string_view list);

void sort_and_merge(std::vector<Architecture>& architectures);

// nvcc's spelling: "sm_90a" or "compute_75".
std::string name_of(const Architecture& architecture);
std::vector<std::string> names_of(const std::vector<Architecture>& architectures);

bool runs_on(const Architecture& code, int gpu_capability);

}  // namespace opsmith
