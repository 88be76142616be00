// compile_commands.json, from which editors such as clangd learn how to read an op's sources.
#pragma once

#include "build/folders.hpp"
#include "build/plan.hpp"

namespace opsmith {

// Puts this back end's commands in the op's folder, and keeps the other's. It never fails, and does nothing for a
// bundled op, a read-only folder, or a file of that name that it did not write.
void write_compile_commands(const Folders& folders, const Blueprint& blueprint, const Toolchain& toolchain);

}  // namespace opsmith
