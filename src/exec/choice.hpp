// Whether someone else's build gets CUDA, for which GPUs, and from which tools. Pure.
#pragma once

#include "exec/situation.hpp"

namespace opsmith {

// The toolchain has no architectures if the build is to go without CUDA; its notes then say why. Throws Error, with the
// fix, where CUDA is clearly wanted and cannot be had, or where there is no compiler.
Toolchain choose_toolchain(const Situation& situation, const Trial& trial);

// The same for a build that may need neither: what cannot be had is left out, with a note. That may be the compiler.
Toolchain choose_what_there_is(Situation situation, const Trial& trial);

// The C compiler that comes with a C++ one: "x86_64-conda-linux-gnu-gcc", "clang-16". Empty if the name does not tell.
std::string c_name_of(const std::string& cpp_name);

}  // namespace opsmith
