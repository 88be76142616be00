#include "runtime/cuda_driver.hpp"

#include <string>

#include "base/error.hpp"

namespace opsmith::runtime {
namespace {

constexpr int kSuccess = 0;

void check(int status, int ordinal) {
  if (status == kSuccess) return;
  throw Error("cannot use cuda:" + std::to_string(ordinal) + ": the NVIDIA driver gave error " +
              std::to_string(status) + "; check nvidia-smi and CUDA_VISIBLE_DEVICES");
}

}  // namespace

CudaDriver::CudaDriver(const std::filesystem::path& file) : library_(file) {
  library_.keep_loaded();
  find("cuInit", init_);
  find("cuDeviceGet", get_device_);
  find("cuCtxGetDevice", get_current_device_);
  find("cuDevicePrimaryCtxRetain", retain_primary_context_);
  find("cuDevicePrimaryCtxRelease_v2", release_primary_context_);
  find("cuCtxPushCurrent_v2", push_context_);
  find("cuCtxPopCurrent_v2", pop_context_);
  find("cuStreamIsCapturing", capture_status_);
  find("cuStreamSynchronize", synchronize_stream_);
  find("cuCtxSynchronize", synchronize_context_);
}

bool CudaDriver::is_capturing(void* stream) const {
  int status = 0;  // CU_STREAM_CAPTURE_STATUS_NONE
  return capture_status_(stream, &status) != kSuccess || status != 0;
}

void CudaDriver::wait_for_stream(void* stream) const {
  if (const int status = synchronize_stream_(stream); status != kSuccess) {
    throw Error("the work on its stream failed with CUDA error " + std::to_string(status));
  }
}

bool CudaDriver::wait_for_gpu() const { return synchronize_context_() == kSuccess; }

void* CudaDriver::address_of(const char* name) const {
  if (void* address = library_.symbol(name)) return address;
  throw Error(std::string("the NVIDIA driver has no ") + name + "; install a driver for CUDA 11 or newer");
}

CurrentGpu::CurrentGpu(const CudaDriver& driver, int ordinal) : driver_(driver) {
  if (driver.get_device_(&device_, ordinal) != kSuccess) {
    check(driver.init_(0), ordinal);
    check(driver.get_device_(&device_, ordinal), ordinal);
  }
  int current = 0;
  if (driver.get_current_device_(&current) == kSuccess && current == device_) return;

  void* context = nullptr;
  check(driver.retain_primary_context_(&context, device_), ordinal);
  const int status = driver.push_context_(context);
  if (status != kSuccess) driver.release_primary_context_(device_);
  check(status, ordinal);
  switched_ = true;
}

CurrentGpu::~CurrentGpu() {
  if (!switched_) return;
  void* context = nullptr;
  driver_.pop_context_(&context);
  driver_.release_primary_context_(device_);
}

}  // namespace opsmith::runtime
