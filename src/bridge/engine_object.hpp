// The engine behind opsmith.LLM. _bridge.pyi describes these functions.
#pragma once

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"

namespace opsmith::bridge {

Ref gpu_capabilities(PyObject* module, PyObject* arguments);
Ref check_sampling_params(PyObject* module, PyObject* params);

Ref open_engine(ModuleState& state, PyObject* arguments);
Ref quantize_checkpoint(ModuleState& state, PyObject* arguments);
Ref describe_engine(PyObject* module, PyObject* engine);
Ref engine_stats(PyObject* module, PyObject* engine);

Ref submit_requests(PyObject* module, PyObject* arguments);
Ref next_outputs(ModuleState& state, PyObject* submission);
Ref abort_sample(PyObject* module, PyObject* arguments);
Ref abort_submission(PyObject* module, PyObject* submission);

}  // namespace opsmith::bridge
