// What the processor says of itself.
#pragma once

#include <string>
#include <vector>

namespace opsmith {

// Empty if neither the system nor the processor gives one.
std::string processor_name();

// Of "avx2", "avx512" and "neon", those that both the processor and the system support.
std::vector<std::string> instruction_sets();

}  // namespace opsmith
