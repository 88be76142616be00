// A ring of stages in shared memory, which the producers fill and all consumer warps read in order. From sm_80 each
// slot has two mbarriers. On sm_75 each producer has two named barriers.
#pragma once

#include "cuda/resident/program.cuh"

namespace opsmith::inference::resident {

// Where a stage's slices and sums lie in shared memory. The producer works it out, so that the consumers need not.
struct alignas(16) StagePlaces {
  uint32_t first_inputs;  // the first token's TokenSlice of the stage's first columns
  uint32_t last_inputs;   // and of its last
  uint32_t sums;
};

// What lies past the end of a row is zero: floats themselves, and of codes their scales.
struct Stage {
  uint64_t filled;  // mbarriers
  uint64_t emptied;
  StagePlaces places;
  alignas(kStageHeaderBytes) char weights[kStageRows][kStageRowStride];
  uint32_t scales[kStageRows][kScaleRowStride];  // only in a ring that holds codes
};

// A place in the ring, and whether it is on an even or odd lap.
struct Slot {
  uint32_t address;
  uint32_t lap = 0;

  __device__ __forceinline__ Slot(const Program& program, int index)
      : address(shared_address(shared_at<Stage>(program.ring)) + index * program.stage_bytes) {}

  // By at most one lap.
  __device__ __forceinline__ void advance(const Program& program, int stages) {
    address += stages * program.stage_bytes;
    if (address < shared_address(shared_at<Stage>(program.ring)) + program.ring_bytes) return;
    address -= program.ring_bytes;
    lap ^= 1;
  }
};

#if __CUDA_ARCH__ >= 800

// Each warp has its own.
class Ring {
 public:
  // By a block's first threads, before a barrier.
  __device__ __forceinline__ static void initialize(const Program& program) {
    if (threadIdx.x >= program.stages) return;
    const auto set = [](uint64_t& barrier, int arrivals) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
    };
    Stage& stage = item_at<Stage>(Slot(program, threadIdx.x).address);
    set(stage.filled, 1);
    set(stage.emptied, kThreads + 1);
#if __CUDA_ARCH__ == 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  __device__ __forceinline__ Ring(const Program& program, int first_stage) : slot_(program, first_stage) {}

  __device__ __forceinline__ uint32_t stage() const { return slot_.address; }
  __device__ __forceinline__ uint32_t filled_barrier() const { return stage() + offsetof(Stage, filled); }

  __device__ __forceinline__ void wait_until_filled() const {
    while (!has_ended(filled_barrier(), slot_.lap)) {
    }
  }
  // Every lane arrives for its own reads, or racecheck would not see that they are done.
  __device__ __forceinline__ void release(const Program& program) {
    arrive(stage() + offsetof(Stage, emptied));
    slot_.advance(program, 1);
  }
  __device__ __forceinline__ void after_barrier() {}

  // For the producers. A barrier tells only its phase's parity, so one that is two laps behind looks as if it had
  // ended. In a short ring it can be, if another producer is slow to leave. It cannot once the last lap's stage has
  // come.
  __device__ __forceinline__ bool is_empty(const Program& program) const {
    if (program.stages < 2 * program.producers && !has_ended(filled_barrier(), slot_.lap ^ 1)) return false;
    return has_ended(stage() + offsetof(Stage, emptied), slot_.lap ^ 1);
  }
  __device__ __forceinline__ void wait_until_empty(const Program& program) const {
    while (!is_empty(program)) pause();
  }

  // The slot is filled once the lanes' cp.async and `bulk_bytes` of TMA have come.
  __device__ __forceinline__ void commit(const Program& program, int lane, [[maybe_unused]] int bulk_bytes) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(filled_barrier()) : "memory");
    __syncwarp();
#if __CUDA_ARCH__ == 900
    if (lane == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(filled_barrier()), "r"(bulk_bytes)
                   : "memory");
    }
#else
    if (lane == 0) arrive(filled_barrier());
#endif
    last_ = slot_;
    has_last_ = true;
    slot_.advance(program, program.producers);
  }

  // Loads in flight hold up the values that blocks wait for, so a producer has one stage on its way at a time. That
  // slot is not refilled before this call, or the producer could miss a lap.
  __device__ __forceinline__ void wait_for_last(int lane) const {
    if (!has_last_) return;
    while (!has_ended(last_.address + offsetof(Stage, filled), last_.lap)) pause();
    __syncwarp();
    if (lane == 0) arrive(last_.address + offsetof(Stage, emptied));
  }

 private:
  __device__ __forceinline__ static void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  __device__ __forceinline__ static bool has_ended(uint32_t barrier, uint32_t lap) {
    uint32_t done = 0;
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
        : "=r"(done)
        : "r"(barrier), "r"(lap)
        : "memory");
    return done != 0;
  }

  // Before sm_90 a wait is a loop, which would take cycles from the consumers.
  __device__ __forceinline__ static void pause() {
#if __CUDA_ARCH__ < 900
    __nanosleep(20);
#endif
  }

  Slot slot_;
  Slot last_ = slot_;
  bool has_last_ = false;
};

#else

// There are no more slots than producers, so a producer's barriers serve one stage at a time.
class Ring {
 public:
  __device__ __forceinline__ static void initialize(const Program& /*program*/) {}

  __device__ __forceinline__ Ring(const Program& program, int first_stage)
      : slot_(program, first_stage % program.stages), producer_(first_stage), is_fresh_(first_stage < program.stages) {}

  __device__ __forceinline__ uint32_t stage() const { return slot_.address; }

  __device__ __forceinline__ void wait_until_filled() {
    sync(kFilled + producer_);
    after_barrier();
  }
  // The slot goes back after the consumers' next barrier, for the reason in split_barrier.cuh.
  __device__ __forceinline__ void release(const Program& program) {
    owed_ = kEmptied + wrapped(producer_ + program.stages);
    producer_ = wrapped(producer_ + 1);
    slot_.advance(program, 1);
  }
  __device__ __forceinline__ void after_barrier() {
    if (owed_ != 0) arrive(owed_);
    owed_ = 0;
  }

  __device__ __forceinline__ void wait_until_empty(const Program& /*program*/) const {
    if (!is_fresh_) sync(kEmptied + producer_);
  }
  __device__ __forceinline__ void commit(const Program& program, int /*lane*/, int /*bulk_bytes*/) {
    arrive(kFilled + producer_);
    slot_.advance(program, kMaxProducers - program.stages);
    is_fresh_ = false;
  }

 private:
  static constexpr int kFilled = 4;
  static constexpr int kEmptied = kFilled + kMaxProducers;

  __device__ __forceinline__ static int wrapped(int producer) {
    return producer < kMaxProducers ? producer : producer - kMaxProducers;
  }
  __device__ __forceinline__ static void sync(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads + kWarpSize) : "memory");
  }
  __device__ __forceinline__ static void arrive(int barrier) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads + kWarpSize) : "memory");
  }

  Slot slot_;
  int producer_;  // of the stage
  int owed_ = 0;  // a barrier that the consumers have yet to arrive at
  bool is_fresh_;
};

#endif

}  // namespace opsmith::inference::resident
