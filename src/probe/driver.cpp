#include "probe/driver.hpp"

#include <array>

#include "base/error.hpp"
#include "os/environment.hpp"
#include "probe/driver_library.hpp"

namespace opsmith {
namespace {

#ifdef _WIN32
constexpr const char* kDriverLibrary = "nvcuda.dll";
#else
constexpr const char* kDriverLibrary = "libcuda.so.1";
#endif

// From cuda.h.
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

std::string no_gpu() {
  std::string problem = "the NVIDIA driver sees no GPU";
  if (!has_variable("CUDA_VISIBLE_DEVICES")) return problem;
  return problem + " with CUDA_VISIBLE_DEVICES=\"" + environment_variable("CUDA_VISIBLE_DEVICES") + "\"";
}

std::string describe_status(const char* function, int status) {
  switch (status) {
    case DriverLibrary::kNoSuchFunction: return std::string(kDriverLibrary) + " has no " + function;
    case 34: return std::string(kDriverLibrary) + " is the toolkit's stub, not a driver";
    case 100: return no_gpu();
    case 802: return "the GPUs are not ready, as when an NVSwitch machine's fabric manager is not running";
    case 803: return kDriverMismatch;
    case 804:
      return std::string(kDriverLibrary) + " is a forward-compatibility library, which this GPU does not support";
    default: return std::string(function) + " failed with CUDA error " + std::to_string(status);
  }
}

template <class... Arguments>
void call(const DriverLibrary& library, const char* name, Arguments... arguments) {
  if (const int status = library.call(name, arguments...); status != 0) throw Error(describe_status(name, status));
}

Gpu probe_gpu(const DriverLibrary& library, int index) {
  int device = 0;
  int major = 0;
  int minor = 0;
  std::array<char, 256> name{};
  call(library, "cuDeviceGet", &device, index);
  call(library, "cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device);
  call(library, "cuDeviceGetAttribute", &major, kCapabilityMajor, device);
  call(library, "cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
  return {name.data(), 10 * major + minor};
}

}  // namespace

Driver probe_driver() {
  Driver driver;
  try {
    const DriverLibrary library(kDriverLibrary);
    int count = 0;
    call(library, "cuInit", 0U);
    call(library, "cuDriverGetVersion", &driver.cuda_version);
    call(library, "cuDeviceGetCount", &count);
    for (int index = 0; index < count; ++index) driver.gpus.push_back(probe_gpu(library, index));
    if (count == 0) driver.problem = no_gpu();
  } catch (const Error& error) {
    return {.cuda_version = 0, .gpus = {}, .problem = error.what()};
  }
  return driver;
}

}  // namespace opsmith
