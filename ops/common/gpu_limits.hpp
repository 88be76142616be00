// What a kernel may count on. Tilings are pure functions of this, so they are tested for any GPU with none at hand.
#pragma once

#include <algorithm>

namespace opsmith {

struct GpuLimits {
  int architecture = 0;  // that the running code was compiled for: 75 when a newer GPU runs compute_75 code
  int multiprocessors = 0;
  int block_shared_bytes = 0;  // the most that a block may have
  int multiprocessor_shared_bytes = 0;
  int multiprocessor_threads = 0;
  int l2_bytes = 0;

  constexpr bool has_async_copy() const { return architecture >= 80; }

  // How many such blocks a multiprocessor holds, if registers allow. From sm_80 the driver keeps 1 KB for each.
  constexpr int resident_blocks(int threads, int shared_bytes) const {
    const int kept = architecture >= 80 ? 1024 : 0;
    return std::min(multiprocessor_threads / threads, multiprocessor_shared_bytes / std::max(shared_bytes + kept, 1));
  }
};

// A device's limits, cut down to those of the architecture's own GPUs. So older code behaves on a newer GPU as it does
// at home, which is what lets OPSMITH_CUDA test it.
constexpr GpuLimits within_architecture(GpuLimits device) {
  const int architecture = device.architecture;
  if (architecture >= 90) return device;
  const int shared_kb = architecture < 80 ? 64 : architecture == 80 || architecture == 87 ? 164 : 100;
  const int threads = architecture < 80 ? 1024 : architecture == 80 ? 2048 : 1536;
  device.multiprocessor_shared_bytes = std::min(device.multiprocessor_shared_bytes, shared_kb * 1024);
  device.block_shared_bytes = std::min(device.block_shared_bytes, (shared_kb - (architecture >= 80 ? 1 : 0)) * 1024);
  device.multiprocessor_threads = std::min(device.multiprocessor_threads, threads);
  return device;
}

}  // namespace opsmith
