#include "runtime/gpu.hpp"

#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::runtime {

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  const CurrentGpu current(driver_, ordinal);  // or the context would be made and destroyed for each call
  call("cuDeviceGet", &device_, ordinal);
  void* context = nullptr;
  call("cuDevicePrimaryCtxRetain", &context, device_);
}

Gpu::~Gpu() { clean_up("cuDevicePrimaryCtxRelease_v2", device_); }

void Gpu::check(int status, const char* name) const {
  if (status == 0) return;
  const char* reason = nullptr;
  function<int, const char**>("cuGetErrorString")(status, &reason);
  throw CallError(status == kOutOfMemory ? OPSMITH_OUT_OF_MEMORY : OPSMITH_FAILED,
                  std::string(name) + " failed on " + device_name({OPSMITH_DEVICE_CUDA, ordinal_}) + ": " +
                      (reason != nullptr ? reason : "CUDA error " + std::to_string(status)));
}

}  // namespace opsmith::runtime
