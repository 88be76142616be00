// The rows of model/family.hpp, for init_inference.
#pragma once

#include "bridge/python.hpp"

namespace opsmith::bridge {

Ref families_as_json(PyObject* module, PyObject* arguments);

}  // namespace opsmith::bridge
