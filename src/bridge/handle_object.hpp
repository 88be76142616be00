// The Python object for a handle that an op returned.
#pragma once

#include <memory>
#include <span>

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"
#include "bridge/stream.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::bridge {

Ref make_handle_type();

// The object destroys the handle when it is collected, and only then lets go of `kept`. The handle may write to the
// torch tensors in `written` until then, so its end raises their versions.
Ref wrap_handle(const std::shared_ptr<ModuleState>& state, runtime::OwnedHandle handle, Ref kept, ArrayOwners owners,
                std::span<PyObject* const> written);

// Null unless `object` is of `type`.
const runtime::OwnedHandle* unwrap_handle(PyObject* type, PyObject* object);

// Of the arrays that a handle was made from.
ArrayOwners owners_behind(PyObject* handle);

// A borrowed tuple, or null if there are none.
PyObject* tensors_written_by(PyObject* handle);

}  // namespace opsmith::bridge
