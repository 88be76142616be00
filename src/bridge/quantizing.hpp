// What init_inference and save_quantized ask of the engine. _bridge.pyi describes the functions.
#pragma once

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"

namespace opsmith::bridge {

// Calls Python's `on_stage`, with the GIL held. It is also where Ctrl-C is noticed.
void report_stage(PyObject* on_stage, const char* stage, int64_t done, int64_t total);

Ref write_samples(ModuleState& state, PyObject* arguments);
Ref write_quantized(PyObject* module, PyObject* arguments);

}  // namespace opsmith::bridge
