// Finds Microsoft's compilers, and asks them what they are.
#pragma once

#include "probe/tools.hpp"

namespace opsmith {

// True for "cl", "C:\...\CL.EXE" and "sccache cl".
bool runs_cl(const Command& command);

// The platform's own cl in every toolset of every Visual Studio and Build Tools, newest first. Each has its origin and
// command. If vswhere fails, the list has one entry that says so.
std::vector<Compiler> find_msvc(const Platform& platform, std::chrono::milliseconds patience);

// Fills in the facts or the problem of a compiler that runs cl, and the variables that it needs.
void ask_msvc(Compiler& compiler, std::chrono::milliseconds patience);

}  // namespace opsmith
