#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

// The name under which the loader will look for this shared library: "libz.so.1". Empty if it gives none, or is not
// 64-bit ELF.
std::string soname_of(std::string_view library);

// The names of the shared libraries that it links. None unless it is 64-bit ELF.
std::vector<std::string> libraries_needed_by(std::string_view library);

}  // namespace opsmith
