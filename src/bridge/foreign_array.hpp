// Arrays other than torch's, read through __dlpack__.
#pragma once

#include "bridge/python.hpp"
#include "bridge/scratch.hpp"
#include "bridge/tensor_view.hpp"
#include "bridge/torch.hpp"

namespace opsmith::bridge {

bool is_foreign_array(PyObject* object);

// A GPU array's pending work is ordered before the stream that the call will use: `torch`'s, or the default one if
// that is null. CuPy's is left to CallStream. Throws CallError with words that follow the argument's name.
TensorView view_foreign_array(PyObject* array, const Torch* torch, Scratch& scratch);

}  // namespace opsmith::bridge
