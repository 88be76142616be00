// The little of NVIDIA's driver that a call needs.
#pragma once

#include <filesystem>

#include "os/library.hpp"

namespace opsmith::runtime {

#ifdef _WIN32
inline constexpr const char* kCudaDriverFile = "nvcuda.dll";
#else
inline constexpr const char* kCudaDriverFile = "libcuda.so.1";
#endif

class CudaDriver {
 public:
  // Throws Error if the driver is absent.
  explicit CudaDriver(const std::filesystem::path& file = kCudaDriverFile);

  // Throws Error if the driver has no such function.
  template <class Function>
  void find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(address_of(name));
  }

  // These act on the current GPU. A stream that the driver will not answer for counts as capturing.
  bool is_capturing(void* stream) const;
  void wait_for_stream(void* stream) const;  // throws Error if its work has failed
  bool wait_for_gpu() const;                 // false if it cannot

 private:
  friend class CurrentGpu;

  void* address_of(const char* name) const;

  Library library_;
  int (*init_)(unsigned flags) = nullptr;
  int (*get_device_)(int* device, int ordinal) = nullptr;
  int (*get_current_device_)(int* device) = nullptr;
  int (*retain_primary_context_)(void** context, int device) = nullptr;
  int (*release_primary_context_)(int device) = nullptr;
  int (*push_context_)(void* context) = nullptr;
  int (*pop_context_)(void** context) = nullptr;
  int (*capture_status_)(void* stream, int* status) = nullptr;
  int (*synchronize_stream_)(void* stream) = nullptr;
  int (*synchronize_context_)() = nullptr;
};

// Makes a GPU the calling thread's current one for a scope. An op's own copy of cudart follows the driver's choice, and
// would otherwise launch on whichever GPU the thread last used, or on the first.
class CurrentGpu {
 public:
  // Throws Error if the driver refuses.
  CurrentGpu(const CudaDriver& driver, int ordinal);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  const CudaDriver& driver_;
  int device_ = 0;
  bool switched_ = false;
};

}  // namespace opsmith::runtime
