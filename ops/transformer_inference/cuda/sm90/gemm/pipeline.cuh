// The mbarriers by which one producer thread and eight consumer warps share a ring of stages, and the TMA copies that
// fill it.
#pragma once

#include "common/tma.cuh"
#include "cuda/sm90/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

inline constexpr int kConsumerWarps = 8;

struct Barriers {
  TmaBarrier full[kMaxRingStages];   // a stage's copies have landed
  TmaBarrier empty[kMaxRingStages];  // the consumers have read it; with multicast, those of both blocks
  TmaBarrier drained;                // the same for the sums that they staged over the ring's end

  __device__ __forceinline__ void initialise(int multicast) {
#pragma unroll 1
    for (int stage = 0; stage < kMaxRingStages; ++stage) {
      full[stage].initialise();
      empty[stage].initialise(kConsumerWarps * multicast);
    }
    drained.initialise(kConsumerWarps * multicast);
  }
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

// A place in the ring. Each tile starts at stage 0, which the staged sums of the tile before leave free, so each stage
// keeps a phase of its own.
struct Cursor {
  int stage = 0;
  uint32_t phases = 0;

  __device__ __forceinline__ int phase() const { return static_cast<int>(phases >> stage & 1); }
  __device__ __forceinline__ void advance(int stages) {
    phases ^= 1U << stage;
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
};

// By a whole consumer warp: tells each producer that writes to this block.
__device__ __forceinline__ void release(TmaBarrier& barrier, int multicast) {
  const int lane = threadIdx.x % 32;
  if (multicast == 1) {
    if (lane == 0) barrier.arrive();
  } else if (lane < multicast) {
    barrier.arrive_in_cluster_block(lane);
  }
}

// Starts the copy of a map's box, from byte `byte` of line `line` on, and with multicast to both blocks of the cluster.
__device__ __forceinline__ void load_box(void* to, const TensorMap& map, int byte, int line, TmaBarrier& barrier,
                                         int multicast = 1) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
#define OPSMITH_LOAD_BOX(OPTION, MASK)                                                              \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" OPTION \
               " [%0], [%1, {%2, %3}], [%4]" MASK ";" ::"r"(address),                               \
               "l"(&map), "r"(byte / 2), "r"(line), "r"(barrier.address()), "h"(uint16_t{3})        \
               : "memory")
  if (multicast == 1) {
    OPSMITH_LOAD_BOX("", "");
  } else {
    OPSMITH_LOAD_BOX(".multicast::cluster", ", %5");
  }
#undef OPSMITH_LOAD_BOX
}

// A matrix of `lines` lines of `pitch` bytes, read in boxes of 64 lines by `box_bytes`. Boxes of 128 are swizzled.
inline TensorMap map_of_lines(const void* data, int64_t lines, int64_t pitch, int box_bytes) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(pitch / 2), static_cast<cuuint64_t>(lines)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(pitch)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / 2), kPanelRows};
  return encode_tensor_map(data, 2, sizes, strides, box,
                           box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace opsmith::inference::gemm::sm90
