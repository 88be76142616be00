// Flags are written as gcc takes them, so that one manifest and one content key serve every compiler. These say the
// same to Microsoft's tools. A flag that starts with "/" is theirs already. Each throws Error for one that they lack.
#pragma once

#include <string>
#include <vector>

#include "probe/version.hpp"

namespace opsmith {

// Of flags that set the same thing, only the one that wins is kept, since cl warns of the others.
std::vector<std::string> flags_for_cl(const std::vector<std::string>& flags, const Version& cl);

// Translates what -Xcompiler hands on, and leaves nvcc's own flags alone.
std::vector<std::string> flags_for_nvcc_with_cl(const std::vector<std::string>& flags, const Version& cl);

// For what sort_flags gives the link.
std::vector<std::string> flags_for_link(const std::vector<std::string>& flags);

// "z.lib" for "z".
std::string library_for_link(const std::string& name);

}  // namespace opsmith
