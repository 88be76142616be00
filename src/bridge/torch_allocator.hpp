// The engine's memory, from torch.
#pragma once

#include "bridge/python.hpp"
#include "runtime/call_error.hpp"
#include "runtime/memory.hpp"

namespace opsmith::bridge {

// It may be used without the GIL, but not destroyed. `allocate(bytes, on_host)` returns a tensor and its aligned
// address. torch's lack of memory throws CallError, which the engine may get over; any other exception, PythonError.
class TorchAllocator : public runtime::Allocator {
 public:
  explicit TorchAllocator(Ref allocate) : allocate_(std::move(allocate)) {}

  runtime::Buffer allocate(size_t bytes) override { return buffer(bytes, Py_False); }
  runtime::Buffer allocate_host(size_t bytes) override { return buffer(bytes, Py_True); }
  // torch says when there is no more.
  size_t available() override { return size_t{1} << 44; }

  // Runs `body` without the GIL. If that fails for lack of torch's memory, the exception is torch's own.
  template <class Body>
  void run(Body body) {
    try {
      const ReleasedGil released;
      body();
    } catch (const runtime::CallError& error) {
      if (error.status() == OPSMITH_OUT_OF_MEMORY) raise_kept();
      throw;
    }
    kept_ = {};
  }

 private:
  runtime::Buffer buffer(size_t bytes, PyObject* on_host);
  void raise_kept();

  Ref allocate_;
  Ref kept_;
};

}  // namespace opsmith::bridge
