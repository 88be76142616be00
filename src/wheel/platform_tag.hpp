// Which machines a wheel's libraries load on. Pure functions.
#pragma once

#include <string>
#include <vector>

#include "probe/platform.hpp"
#include "wheel/packing.hpp"

namespace opsmith {

// What these libraries link, other than each other and the parts of glibc. Sorted.
std::vector<std::string> outside_needs(const std::vector<Member>& libraries);

// manylinux only with no outside need. `glibc_minor` is the newest that a library names.
std::string platform_tag(const Platform& platform, int glibc_minor, bool has_outside_needs);

}  // namespace opsmith
