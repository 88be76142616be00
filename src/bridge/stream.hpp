// The CUDA stream of a call: CuPy's current one if all its arrays are CuPy's, and otherwise torch's.
#pragma once

#include "bridge/python.hpp"
#include "bridge/torch.hpp"
#include "opsmith/abi.h"

namespace opsmith::bridge {

// Whose arrays a call works on, as arguments or through its handles.
struct ArrayOwners {
  bool cupy = false;
  bool others = false;
  bool unknown = false;  // some are neither CuPy's nor torch's, so there is no stream of theirs to make wait

  void add(const ArrayOwners& more) {
    cupy = cupy || more.cupy;
    others = others || more.others;
    unknown = unknown || more.unknown;
  }
};

// Never imports CuPy.
bool is_cupy_array(PyObject* object);

// Where CuPy's stream is not the call's, the two wait for each other on the GPU, and the host waits for neither.
class CallStream {
 public:
  // Puts the call after CuPy's pending work. `torch` may be null.
  CallStream(OpsmithDevice device, ArrayOwners owners, const Torch* torch);

  // Null is the default stream.
  void* get() const { return stream_; }

  // Puts CuPy's later work after the call.
  void finish() const;

 private:
  int device_index_;
  void* stream_ = nullptr;
  void* cupy_stream_ = nullptr;
};

}  // namespace opsmith::bridge
