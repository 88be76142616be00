// One GPU, through the driver API alone, for memory and streams.
#pragma once

#include <memory>
#include <string>

#include "runtime/cuda_driver.hpp"

namespace opsmith::runtime {

// Retains the GPU's primary context, which torch and the ops use too. The driver frees all that was made in a context
// when its last user releases it, so every buffer, stream and event keeps one of these.
class Gpu {
 public:
  // Throws Error if there is no driver or no such GPU.
  explicit Gpu(int ordinal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  int ordinal() const { return ordinal_; }
  int device() const { return device_; }  // its CUdevice

  // Calls the driver's function `name` with this GPU current, and gives its status. The arguments' types must be those
  // of cuda.h: size_t for sizes, and any pointer for a CUdeviceptr.
  template <class... Arguments>
  int attempt(const char* name, Arguments... arguments) const {
    const CurrentGpu current(driver_, ordinal_);
    return function<Arguments...>(name)(arguments...);
  }

  // The same, but a failure throws CallError.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check(attempt(name, arguments...), name);
  }

  // The same for destructors. At exit and after a fork the driver is out of reach, and nothing is left to free.
  template <class... Arguments>
  void clean_up(const char* name, Arguments... arguments) const noexcept {
    try {
      attempt(name, arguments...);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  }

  static constexpr int kOutOfMemory = 2;  // CUDA_ERROR_OUT_OF_MEMORY

  // Throws CallError unless `status`, which the function `name` gave, is success.
  void check(int status, const char* name) const;

 private:
  // A look-up takes a fraction of the time of the cheapest of these calls.
  template <class... Arguments>
  auto function(const char* name) const {
    int (*found)(Arguments...) = nullptr;
    driver_.find(name, found);
    return found;
  }

  CudaDriver driver_;
  int ordinal_;
  int device_ = 0;
};

}  // namespace opsmith::runtime
