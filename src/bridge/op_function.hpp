// The Python callable for one function of an op.
#pragma once

#include <memory>
#include <string>

#include "bridge/module_state.hpp"
#include "bridge/python.hpp"

namespace opsmith::bridge {

// `op` is a capsule of LoadedOp. Whether it has a function of that name shows at the first call on each device.
Ref make_op_function(std::shared_ptr<ModuleState> state, PyObject* op, const std::string& name);

}  // namespace opsmith::bridge
