// Attention over few keys leaves the memory idle, so it brings the start of a large MLP's weights into the L2 cache.
#pragma once

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "stack.hpp"

namespace opsmith::inference {

class WeightPrefetch {
 public:
  WeightPrefetch() = default;
  WeightPrefetch(const Launcher& launcher, const Matrices& up, const Heads& heads, const Step& step) {
    const int64_t room = launcher.gpu.l2_bytes / 3;
    // Smaller matrices wait in their product's registers anyway.
    if (up.count * up.parts[0].rows * up.parts[0].row_bytes() <= room) return;
    for (int part = 0; part < up.count; ++part) {
      if (!is_aligned(up.parts[part].weight.data, 16)) return;
      weights_[part] = up.parts[part].weight.as<char>();
    }
    pieces_ = static_cast<int>(room / up.count / kPieceBytes);
    most_keys_ =
        static_cast<int>(room / (2 * step.tokens() * heads.key_width() * size_of(step.batches[0].cache.data.type)));
  }

  // Every thread of the grid calls it, with the longest sequence's length. More keys would push the weights out
  // again.
  __device__ __forceinline__ void fetch([[maybe_unused]] int64_t keys) const {
#if __CUDA_ARCH__ >= 900
    if (keys > most_keys_ || threadIdx.x % kWarpSize != 0) return;
    const int blocks = gridDim.x * gridDim.y * gridDim.z;
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const int pieces = weights_[1] == nullptr ? pieces_ : 2 * pieces_;
    for (int piece = block + threadIdx.x / kWarpSize * blocks; piece < pieces;
         piece += blockDim.x / kWarpSize * blocks) {
      const char* from =
          piece < pieces_ ? weights_[0] + piece * kPieceBytes : weights_[1] + (piece - pieces_) * kPieceBytes;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPieceBytes));
    }
#endif
  }

 private:
  static constexpr int64_t kPieceBytes = 16384;

  const char* weights_[2] = {};
  int pieces_ = 0;  // of each matrix
  int most_keys_ = 0;
};

}  // namespace opsmith::inference
