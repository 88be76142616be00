#include "bridge/dlpack.hpp"

#include <string>

#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::bridge::dlpack {

OpsmithDevice backend_device(OpsmithDevice memory) {
  switch (memory.type) {
    case OPSMITH_DEVICE_CPU:
    case kPinnedHostDevice: return runtime::kCpu;
    case OPSMITH_DEVICE_CUDA:
    case kManagedCudaDevice: return {OPSMITH_DEVICE_CUDA, memory.index};
    default:
      runtime::refuse("is on a device of DLPack type " + std::to_string(memory.type) +
                      "; move it to the CPU or a CUDA GPU");
  }
}

}  // namespace opsmith::bridge::dlpack
