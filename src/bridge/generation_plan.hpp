// Reads what opsmith.inference.engine_loop has planned.
#pragma once

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"
#include "engine/generation_plan.hpp"
#include "engine/model.hpp"

namespace opsmith::bridge {

// From a LanguageModel, which must outlive the result.
engine::Model to_model(const ModuleState& state, PyObject* model);

// From a Plan, whose tensors must outlive the result.
engine::GenerationPlan to_plan(PyObject* plan);

// From a torch.dtype.
Type to_float_type(PyObject* dtype);

// Of a tensor's data. Null for None.
void* to_address(PyObject* tensor);

}  // namespace opsmith::bridge
