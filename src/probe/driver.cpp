#include "probe/driver.hpp"

#include <array>

#include "os/error.hpp"
#include "os/library.hpp"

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

std::string describe_status(const char* function, int status) {
  switch (status) {
    case 34: return std::string(kDriverLibrary) + " is the toolkit's stub, not a driver";
    case 100: return "the NVIDIA driver sees no GPU";
    case 803: return "the NVIDIA driver's library and kernel module differ, as after an upgrade with no reboot";
    default: return std::string(function) + " failed with CUDA error " + std::to_string(status);
  }
}

template <class... Arguments>
void call(const Library& library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(library.symbol(name));
  if (function == nullptr) throw Error(std::string(kDriverLibrary) + " has no " + name);
  if (const int status = function(arguments...); status != 0) throw Error(describe_status(name, status));
}

Gpu probe_gpu(const Library& library, int index) {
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
    Library library(kDriverLibrary);
    library.keep_loaded();
    int count = 0;
    call(library, "cuInit", 0U);
    call(library, "cuDriverGetVersion", &driver.cuda_version);
    call(library, "cuDeviceGetCount", &count);
    for (int index = 0; index < count; ++index) driver.gpus.push_back(probe_gpu(library, index));
    if (count == 0) driver.problem = "the NVIDIA driver sees no GPU";
  } catch (const Error& error) {
    return {.cuda_version = 0, .gpus = {}, .problem = error.what()};
  }
  return driver;
}

}  // namespace opsmith
