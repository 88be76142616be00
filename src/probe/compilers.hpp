// Finds the C++ compilers and asks them what they are.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

std::vector<Compiler> probe_compilers(Search search, std::chrono::milliseconds patience, const Platform& platform);

// The one that CXX names, then those on PATH whose names start with one of the triples.
std::vector<Compiler> probe_cross_compilers(const std::vector<std::string>& triples,
                                            std::chrono::milliseconds patience);

}  // namespace opsmith
