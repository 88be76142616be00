// Queues of work on a device. On the CPU everything is done at once, so there is never anything to wait for.
// Any thread may use these, whichever GPU is current on it. A failure of the GPU throws CallError(OPSMITH_FAILED).
#pragma once

#include <cstddef>
#include <memory>

#include "opsmith/abi.h"

namespace opsmith::runtime {

class Gpu;

// A point in a stream. Copies refer to the same point, and one that was never recorded has been reached.
class Event {
 public:
  // Returns once the work that was queued before the point is done.
  void wait() const;

 private:
  friend class Stream;

  std::shared_ptr<const Gpu> gpu_;
  std::shared_ptr<void> handle_;
};

// Copies refer to the same stream.
class Stream {
 public:
  // A new stream, which does not synchronize with CUDA's default stream. Throws Error if there is no such GPU.
  explicit Stream(OpsmithDevice device);
  // The caller's cudaStream_t, which must outlive this. Null is CUDA's default stream.
  Stream(OpsmithDevice device, void* borrowed);

  // What an op takes as its stream. Null on the CPU.
  void* handle() const { return handle_.get(); }
  OpsmithDevice device() const { return device_; }

  // Queues a copy between any two places on the host or the device that do not overlap. Pinned host memory is read or
  // written when the copy runs, so leave it alone until then. Any other host source is read before this returns.
  void copy(void* to, const void* from, size_t bytes) const;

  Event record() const;
  void wait() const;
  // Holds back what is queued from now on until the event, of any stream, has been reached. The host does not wait.
  void wait_for(const Event& event) const;

 private:
  OpsmithDevice device_;
  std::shared_ptr<const Gpu> gpu_;  // null on the CPU
  std::shared_ptr<void> handle_;
};

}  // namespace opsmith::runtime
