// All that the bridge asks of torch. It never imports torch, and uses none of its headers.
#pragma once

#include <memory>

#include "bridge/python.hpp"
#include "bridge/torch_pool.hpp"
#include "bridge/torch_tensors.hpp"
#include "runtime/threads.hpp"

namespace opsmith::bridge {

class Torch {
 public:
  // Null until `module` has finished enough of its import.
  static std::unique_ptr<Torch> adopt(PyObject* module);

  explicit Torch(PyObject* module);

  const TorchTensors& tensors() const { return tensors_; }

  // The calling thread's, which during graph capture is the capturing one. Null is the default stream.
  void* current_stream(int device_index) const;

  // As many as torch would use on the calling thread now: torch's own, or `fallback` if those are out of reach.
  runtime::Threads threads(const runtime::Threads& fallback);

 private:
  TorchTensors tensors_;
  TorchPool pool_;
  Ref get_num_threads_;
  Ref get_raw_stream_;  // null in a build without CUDA
};

}  // namespace opsmith::bridge
