// Calls for those who hold a function's name and plain values, not Python objects.
#pragma once

#include <span>
#include <string_view>

#include "runtime/op_library.hpp"

namespace opsmith::runtime {

// Throws CallError, listing the library's functions, if there is none of that name.
const Function& function_named(const OpLibrary& library, std::string_view name);

// Holds the values against the signature, then calls. They are as host_abi.h describes: a tensor may be
// OPSMITH_CONST_TENSOR, and a handle points to an OwnedHandle. Throws CallError.
Result bind_and_call(const OpLibrary& library, const Function& function, const Resources& resources,
                     std::span<const OpsmithValue> given);

}  // namespace opsmith::runtime
