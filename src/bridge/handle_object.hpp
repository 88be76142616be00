// The Python object for a handle that an op returned.
#pragma once

#include "bridge/python.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::bridge {

Ref make_handle_type();

// The object destroys the handle when it is collected, and only then lets go of `kept`.
Ref wrap_handle(PyObject* type, runtime::OwnedHandle handle, Ref kept);

// Null unless `object` is of `type`.
const runtime::OwnedHandle* unwrap_handle(PyObject* type, PyObject* object);

}  // namespace opsmith::bridge
