// The context calls of NVIDIA's driver, for two GPUs and one thread.
#include <array>
#include <vector>

#include "opsmith/abi.h"

namespace {

constexpr int kNotInitialized = 3;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidContext = 201;

struct Driver {
  bool initialized = false;
  std::array<int, 2> retains{};  // the address of each serves as that GPU's context
  std::vector<int*> stack;
};

Driver& driver() {
  static Driver state;
  return state;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

OPSMITH_EXPORT int cuInit(unsigned /*flags*/) {
  driver().initialized = true;
  return 0;
}

OPSMITH_EXPORT int cuDeviceGet(int* device, int ordinal) {
  if (!driver().initialized) return kNotInitialized;
  *device = ordinal;
  return ordinal < 2 ? 0 : kInvalidDevice;
}

OPSMITH_EXPORT int cuCtxGetDevice(int* device) {
  if (driver().stack.empty()) return kInvalidContext;
  *device = static_cast<int>(driver().stack.back() - driver().retains.data());
  return 0;
}

OPSMITH_EXPORT int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &++driver().retains.at(device);
  return 0;
}

OPSMITH_EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
  --driver().retains.at(device);
  return 0;
}

OPSMITH_EXPORT int cuCtxPushCurrent_v2(void* context) {
  driver().stack.push_back(static_cast<int*>(context));
  return 0;
}

OPSMITH_EXPORT int cuCtxPopCurrent_v2(void** context) {
  *context = driver().stack.back();
  driver().stack.pop_back();
  return 0;
}

OPSMITH_EXPORT int retained_contexts() { return driver().retains[0] + driver().retains[1]; }
}
// NOLINTEND(readability-identifier-naming)
