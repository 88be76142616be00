// Lets Python notice, for each token, whether any of a model's thousands of attributes has changed.
#pragma once

#include <cstdint>

#include "bridge/python.hpp"
#include "bridge/torch_tensors.hpp"

namespace opsmith::bridge {

// A hash of what each object of the tuple is now: its type and, by identity, a dict's keys and values, a list's items
// or another object's __dict__. For a plain tensor it covers the address, type, device, shape and strides.
// The caller keeps all of those objects alive, so that no other can take one's address.
//
// With `by_versions`, a dict's version stands for its contents where Python has one. That is several times as fast,
// but also tells a dict that was changed back from one that never changed.
uint64_t fingerprint(PyObject* tuple, const TorchTensors& tensors, bool by_versions);

}  // namespace opsmith::bridge
