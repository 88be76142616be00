// A ring of weights in shared memory. One thread keeps it full with TMA bulk copies. That thread never waits for a
// result, so memory stays busy while the others do.
#pragma once

#include "cuda/sm90/program.cuh"

namespace opsmith::inference::sm90 {

// Coded weights are followed by all the scales of their band: one copy is quicker than one for each row.
struct alignas(64) Stage {
  char weights[kBandRows][kStageRowBytes + 64];  // padded against bank conflicts
  uint64_t filled;                               // barriers
  uint64_t emptied;

  __device__ __forceinline__ const float* scales() const { return reinterpret_cast<const float*>(this + 1); }
};

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Until an mbarrier's phase of parity `lap` is complete.
__device__ __forceinline__ void wait(const uint64_t& barrier, uint32_t lap) {
  while (true) {
    uint32_t done = 0;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(&barrier)), "r"(lap)
                 : "memory");
    if (done != 0) return;
  }
}

// A place in the ring. The fetching thread has one, and so has each multiplying warp.
class RingCursor {
 public:
  __device__ __forceinline__ RingCursor(const char* start, const Program& program)
      : start_(start), stride_(program.stage_bytes), count_(program.stages) {}

  // By one thread, before a barrier.
  __device__ __forceinline__ void initialize() const {
    for (int index = 0; index < count_; ++index) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&at(index).filled)), "r"(1));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&at(index).emptied)), "r"(kWarps));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ const Stage& ahead(int stages) const {
    return at(index_ + stages - (index_ + stages < count_ ? 0 : count_));
  }

  // The whole warp calls these two, and each of its first lanes sees to one of the next `count` stages.
  __device__ __forceinline__ void wait_until_filled(int lane, int count) const {
    const int own = min(lane, count - 1);
    wait(ahead(own).filled, lap_ ^ (index_ + own < count_ ? 0 : 1));
    __syncwarp();
  }

  __device__ __forceinline__ void release(int lane, int count) {
    __syncwarp();
    if (lane < count)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&ahead(lane).emptied)) : "memory");
    advance(count);
  }

  // It also waits until fewer than `most_in_flight` stages are on their way.
  __device__ __forceinline__ const Stage& next_empty(int most_in_flight) {
    const Stage& stage = at(index_);
    const int earlier = index_ - most_in_flight;
    wait(at(earlier < 0 ? earlier + count_ : earlier).filled, earlier < 0 ? lap_ ^ 1 : lap_);
    wait(stage.emptied, lap_ ^ 1);
    advance(1);
    return stage;
  }

 private:
  __device__ __forceinline__ const Stage& at(int index) const {
    return *reinterpret_cast<const Stage*>(start_ + index * stride_);
  }

  __device__ __forceinline__ void advance(int stages) {
    index_ += stages;
    lap_ ^= index_ < count_ ? 0 : 1;
    index_ -= index_ < count_ ? 0 : count_;
  }

  const char* start_;
  int stride_;
  int count_;
  int index_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace opsmith::inference::sm90
