// A checkpoint whose weights Python reads, one at a time, into memory of its own. _bridge.pyi describes the functions.
#pragma once

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"

namespace opsmith::bridge {

Ref open_checkpoint(PyObject* module, PyObject* folder);
Ref describe_checkpoint(PyObject* module, PyObject* checkpoint);
Ref read_floats(PyObject* module, PyObject* arguments);
Ref read_codes(ModuleState& state, PyObject* arguments);

}  // namespace opsmith::bridge
