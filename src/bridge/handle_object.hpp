// The Python object for a handle that an op returned.
#pragma once

#include "bridge/python.hpp"
#include "bridge/stream.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::bridge {

Ref make_handle_type();

// The object destroys the handle when it is collected, and only then lets go of `kept`.
Ref wrap_handle(PyObject* type, runtime::OwnedHandle handle, Ref kept, ArrayOwners owners);

// Null unless `object` is of `type`.
const runtime::OwnedHandle* unwrap_handle(PyObject* type, PyObject* object);

// Of the arrays that a handle was made from.
ArrayOwners owners_behind(PyObject* handle);

}  // namespace opsmith::bridge
