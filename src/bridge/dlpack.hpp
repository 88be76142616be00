// The layouts of DLPack 1.x that the bridge reads. OpsmithTensor stands for DLTensor.
#pragma once

#include <cstdint>

#include "opsmith/abi.h"

namespace opsmith::bridge::dlpack {

inline constexpr uint32_t kMajorVersion = 1;

inline constexpr int32_t kPinnedHostDevice = 3;
inline constexpr int32_t kManagedCudaDevice = 13;

inline constexpr uint64_t kReadOnlyFlag = 1;
inline constexpr uint64_t kCopiedFlag = 2;

struct Version {
  uint32_t major;
  uint32_t minor;
};

// What a "dltensor_versioned" capsule holds. What a "dltensor" capsule holds begins with the tensor.
struct VersionedTensor {
  Version version;
  void* manager;
  void* deleter;
  uint64_t flags;
  OpsmithTensor tensor;
};

// What a "dlpack_exchange_api" capsule holds, as far as the function that we use.
struct ExchangeApi {
  Version version;
  const ExchangeApi* previous;
  void* allocate;
  void* export_owned;
  void* import_owned;
  // May be null. Returns 0, or sets a Python exception. The view lasts while the object is alive and unchanged.
  int (*view)(void* object, OpsmithTensor* tensor);
};

// The device whose back end can reach that memory. Throws CallError if there is none.
OpsmithDevice backend_device(OpsmithDevice memory);

}  // namespace opsmith::bridge::dlpack
