#include "runtime/stream.hpp"

#include <cstring>

#include "runtime/gpu.hpp"

namespace opsmith::runtime {
namespace {

constexpr unsigned kNonBlocking = 1;    // CU_STREAM_NON_BLOCKING
constexpr unsigned kWithoutTiming = 2;  // CU_EVENT_DISABLE_TIMING

// A stream or an event may be destroyed with work pending: the driver frees it afterwards.
std::shared_ptr<void> create_on(const std::shared_ptr<const Gpu>& gpu, const char* create, unsigned flags,
                                const char* destroy) {
  void* handle = nullptr;
  gpu->call(create, &handle, flags);
  return {handle, [gpu, destroy](void* made) { gpu->clean_up(destroy, made); }};
}

}  // namespace

void Event::wait() const {
  if (gpu_) gpu_->call("cuEventSynchronize", handle_.get());
}

Stream::Stream(OpsmithDevice device) : Stream(device, nullptr) {
  if (gpu_) handle_ = create_on(gpu_, "cuStreamCreate", kNonBlocking, "cuStreamDestroy_v2");
}

Stream::Stream(OpsmithDevice device, void* borrowed) : device_(device) {
  if (device.type == OPSMITH_DEVICE_CPU) return;
  gpu_ = std::make_shared<const Gpu>(device.index);
  handle_ = std::shared_ptr<void>(gpu_, borrowed);
}

void Stream::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  // With unified addressing the driver tells the direction from the addresses.
  if (gpu_) return gpu_->call("cuMemcpyAsync", to, from, bytes, handle());
  std::memcpy(to, from, bytes);
}

Event Stream::record() const {
  Event event;
  if (!gpu_) return event;
  event.gpu_ = gpu_;
  event.handle_ = create_on(gpu_, "cuEventCreate", kWithoutTiming, "cuEventDestroy_v2");
  gpu_->call("cuEventRecord", event.handle_.get(), handle());
  return event;
}

void Stream::wait() const {
  if (gpu_) gpu_->call("cuStreamSynchronize", handle());
}

void Stream::wait_for(const Event& event) const {
  if (gpu_ && event.handle_) gpu_->call("cuStreamWaitEvent", handle(), event.handle_.get(), 0U);
}

}  // namespace opsmith::runtime
