// engine::Generation for init_inference, with torch's memory and stream. _bridge.pyi describes the functions.
#pragma once

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"

namespace opsmith::bridge {

Ref generation_memory(PyObject* module, PyObject* arguments);
Ref start_generation(ModuleState& state, PyObject* arguments);
Ref advance_generation(ModuleState& state, PyObject* arguments);
Ref pick_tokens(ModuleState& state, PyObject* generation);
Ref collect_tokens(PyObject* module, PyObject* generation);
Ref stop_rows(PyObject* module, PyObject* arguments);
Ref best_beams(PyObject* module, PyObject* generation);
Ref generation_pages(PyObject* module, PyObject* generation);
Ref end_generation(PyObject* module, PyObject* generation);

}  // namespace opsmith::bridge
