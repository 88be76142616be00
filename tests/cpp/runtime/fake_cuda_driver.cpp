// NVIDIA's driver for one thread, with an sm_75 and an sm_90 GPU.
#include "fake_cuda_driver.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "opsmith/abi.h"

namespace {

constexpr int kInvalidValue = 1;
constexpr int kNotInitialized = 3;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidContext = 201;
constexpr int kIllegalAddress = 700;

struct Driver {
  bool initialized = false;
  std::array<int, 2> retains{};  // the address of each serves as that GPU's context
  std::vector<int*> stack;
  int fault = 0;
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

OPSMITH_EXPORT int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

OPSMITH_EXPORT int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}

OPSMITH_EXPORT int cuDeviceGetName(char* name, int /*capacity*/, int /*device*/) {
  std::memcpy(name, "Fake", sizeof "Fake");
  return 0;
}

OPSMITH_EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int capability = device == 0 ? 75 : 90;
  *value = attribute == 75 ? capability / 10 : capability % 10;
  return 0;
}

OPSMITH_EXPORT int cuMemAlloc_v2(void** address, size_t bytes) {
  if (driver().stack.empty()) return kInvalidContext;
  if (bytes == 0) return kInvalidValue;
  *address = other_side(std::malloc(bytes));
  return 0;
}

OPSMITH_EXPORT int cuMemFree_v2(void* address) {
  std::free(other_side(address));
  return 0;
}

OPSMITH_EXPORT int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
  std::memcpy(other_side(to), from, bytes);
  return 0;
}

OPSMITH_EXPORT int cuMemcpyDtoH_v2(void* to, void* from, size_t bytes) {
  std::memcpy(to, other_side(from), bytes);
  return 0;
}

OPSMITH_EXPORT int cuCtxSynchronize() { return driver().stack.empty() ? kInvalidContext : driver().fault; }

OPSMITH_EXPORT int cuStreamSynchronize(void* /*stream*/) { return cuCtxSynchronize(); }

OPSMITH_EXPORT int cuStreamIsCapturing(void* /*stream*/, int* status) {
  *status = 0;
  return 0;
}

OPSMITH_EXPORT int cuGetErrorString(int status, const char** text) {
  *text = status == kIllegalAddress ? "an illegal memory access was encountered" : nullptr;
  return *text != nullptr ? 0 : kInvalidValue;
}

void fault_on_gpu() { driver().fault = kIllegalAddress; }

OPSMITH_EXPORT int retained_contexts() { return driver().retains[0] + driver().retains[1]; }
}
// NOLINTEND(readability-identifier-naming)
