// The plan for Microsoft's tools: cl compiles and links, and is nvcc's host compiler.
#pragma once

#include "build/plan.hpp"

namespace opsmith {

Plan make_msvc_plan(const Blueprint& blueprint, const Toolchain& toolchain, const std::filesystem::path& scratch);

// The command for a unit of the CPU back end, short of its output.
Command cl_compile(const Blueprint& blueprint, const Unit& unit, const Compiler& cl);

}  // namespace opsmith
