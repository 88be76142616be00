// The mbarriers by which one producer thread and eight consumer warps share a ring of stages, and the TMA copies that
// fill it.
#pragma once

#include "common/tma.cuh"
#include "cuda/sm90/gemm/tiling.hpp"

namespace opsmith::inference::gemm::sm90 {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kConsumers = kConsumerWarps * 32;

struct Barriers {
  TmaBarrier full[kMaxRingStages];   // a stage's copies have landed
  TmaBarrier empty[kMaxRingStages];  // the consumers have read it
  TmaBarrier drained;                // they have read the sums that they staged over the ring's end
  TmaBarrier received;               // the other splits' sums have landed

  // By a whole warp.
  __device__ __forceinline__ void initialise(int lane) {
    if (lane < kMaxRingStages) full[lane].initialise();
    if (lane < kMaxRingStages) empty[lane].initialise(kConsumerWarps);
    if (lane == 0) drained.initialise(kConsumerWarps);
    if (lane == 0) received.initialise();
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

// By a whole consumer warp.
__device__ __forceinline__ void release(TmaBarrier& barrier) {
  if (elect_one()) barrier.arrive();
}

__device__ __forceinline__ void synchronize_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory");
}

// The halves of a cluster's barrier. It orders no stores, which would mean waiting for all those to global memory.
__device__ __forceinline__ void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Between a thread's ordinary use of shared memory and TMA's.
__device__ __forceinline__ void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts the copy of a map's box, from byte `byte` of line `line` on.
__device__ __forceinline__ void load_box(void* to, const TensorMap& map, int byte, int line, TmaBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(byte / 2), "r"(line), "r"(shared_address(&barrier))
      : "memory");
}

// Starts a copy from this block's shared memory. `to` and `barrier` stand for those of the cluster's block `block`.
__device__ __forceinline__ void send(int block, void* to, const void* from, int bytes, TmaBarrier& barrier) {
  asm volatile(
      "{\n\t.reg .b32 to, barrier_there;\n\t"
      "mapa.shared::cluster.u32 to, %1, %0;\n\t"
      "mapa.shared::cluster.u32 barrier_there, %4, %0;\n\t"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [to], [%2], %3, [barrier_there];\n}" ::
          "r"(block),
      "r"(shared_address(to)), "r"(shared_address(from)), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// A matrix of `lines` lines of `pitch` bytes, read in boxes of `box_lines` by `box_bytes`. Those of 128 are swizzled.
inline TensorMap map_of_lines(const void* data, int64_t lines, int64_t pitch, int box_lines, int box_bytes) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(pitch / 2), static_cast<cuuint64_t>(lines)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(pitch)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / 2), static_cast<cuuint32_t>(box_lines)};
  return encode_tensor_map(data, 2, sizes, strides, box,
                           box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace opsmith::inference::gemm::sm90
