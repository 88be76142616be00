// GPU architectures: their names, and which GPUs their code runs on.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/architecture.hpp"

namespace opsmith {

// One piece of GPU code in a library.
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
