// Matches the arguments of a call to a function's signature.
#pragma once

#include <span>

#include "bridge/argument.hpp"
#include "bridge/scratch.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::bridge {

struct Binding {
  std::span<const OpsmithValue> values;              // in the signature's order
  std::span<PyObject* const> written_torch_tensors;  // also those that its handles were given to write
};

// Raises TypeError for a wrong name, number or type of arguments. Throws CallError for a tensor that cannot be written
// and for another library's handle.
Binding bind(const runtime::OpLibrary& library, const runtime::Function& function, const PythonCall& call,
             const Arguments& arguments, Scratch& scratch);

}  // namespace opsmith::bridge
