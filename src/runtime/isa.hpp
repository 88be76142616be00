// Which instruction set ops may use. Values are abi.h's OPSMITH_ISA_*.
#pragma once

#include <cstdint>
#include <string_view>

namespace opsmith::runtime {

// The best that both the processor and the operating system support.
int32_t detect_isa();

// Lowers `isa` to `cap`, a value of OPSMITH_CPU. An empty cap is none, and an unknown one throws CallError.
int32_t cap_isa(int32_t isa, std::string_view cap);

// detect_isa() under the present value of OPSMITH_CPU.
int32_t allowed_isa();

}  // namespace opsmith::runtime
