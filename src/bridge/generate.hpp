// init_inference's `generate`: a batch in lockstep on an engine of its own, with torch's memory, stream and draws.
#pragma once

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"

namespace opsmith::bridge {

// `loop` is an opsmith.inference.engine_loop.Loop. _bridge.pyi describes the result.
Ref generate(ModuleState& state, PyObject* loop);

}  // namespace opsmith::bridge
