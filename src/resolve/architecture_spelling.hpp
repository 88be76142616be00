// Lists of GPU architectures as other build tools want them. Each takes a sorted list.
#pragma once

#include <string>
#include <vector>

#include "resolve/architecture.hpp"

namespace opsmith {

// "9.0a"
std::string dotted_name(const Architecture& code);

// "8.6;9.0+PTX". torch and Bazel cannot ask for PTX alone, so they get machine code with it.
std::string spell_for_torch(const std::vector<Architecture>& list);
// "sm_86,compute_90"
std::string spell_for_bazel(const std::vector<Architecture>& list);
// "86-real;90"
std::string spell_for_cmake(const std::vector<Architecture>& list);
// "86;90"
std::string spell_as_numbers(const std::vector<Architecture>& list);
// "-gencode=arch=compute_86,code=sm_86", ...
std::vector<std::string> spell_for_nvcc(const std::vector<Architecture>& list);

}  // namespace opsmith
