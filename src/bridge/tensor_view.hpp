#pragma once

#include "bridge/python.hpp"
#include "opsmith/abi.h"

namespace opsmith::bridge {

// A Python array as an op will see it. Valid while the array and the call's Scratch live.
struct TensorView {
  OpsmithTensor tensor{};
  const char* why_unwritable = nullptr;  // completes "out is written, but ..."
  PyObject* torch_tensor = nullptr;      // whose memory this is, if torch's
  bool from_cupy = false;
};

}  // namespace opsmith::bridge
