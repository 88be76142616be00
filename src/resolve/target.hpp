// The systems and processors that ops can be built for, and how their compilers are named.
#pragma once

#include <string>
#include <vector>

#include "probe/platform.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

// Takes a Platform's own name, a compiler's triple, or a wheel's or a container's tag. Throws Error for any other.
Platform parse_target(const std::string& name);

// True if this machine cannot load what is built for it.
bool is_foreign(const Platform& target);

// What the names of the compilers for a target start with, the usual one first.
std::vector<std::string> triples_of(const Platform& target);

// As resolve, for a CPU back end on another kind of machine. If none will do, the fix names a cross compiler.
Toolchain resolve_cross(const std::vector<Compiler>& compilers, const Needs& needs, const Trial& trial);

}  // namespace opsmith
