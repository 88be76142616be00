// Lets Python notice, for each token, whether any of a model's thousands of attributes has changed.
#pragma once

#include <cstdint>

#include "bridge/python.hpp"
#include "bridge/torch_tensors.hpp"

namespace opsmith::bridge {

// A hash of what each object of the tuple is now: its type and, by identity, a dict's keys and values, a list's items
// or another object's __dict__. For a plain tensor it covers the address, type, device, shape and strides.
// The caller keeps all of those objects alive, so that no other can take one's address.
uint64_t fingerprint(PyObject* tuple, const TorchTensors& tensors);

}  // namespace opsmith::bridge
