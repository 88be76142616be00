// A ring of weights in shared memory. One warp keeps it full through the copy engine. That warp never waits for a
// result, so memory stays busy while the others do.
#pragma once

#include "cuda/persistent/program.cuh"

namespace opsmith::inference::persistent {

struct alignas(64) Stage {
  char weights[kBandRows][kStageRowBytes + 64];  // padded against bank conflicts
  // A copy takes whole 16-byte pieces, so a row's scales start up to three places in.
  float scales[kBandRows][stage_slices(4) + 4];
  uint64_t filled;  // barriers
  uint64_t emptied;
};

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A place in the ring. The fetching warp has one, and so has each of the others.
class RingCursor {
 public:
  __device__ __forceinline__ RingCursor(Stage* stages, int count) : stages_(stages), count_(count) {}

  // By one thread, before a barrier. A stage is filled by a copy for each row's weights, and for its scales.
  __device__ __forceinline__ void initialize(bool coded) const {
    for (const Stage* stage = stages_; stage < stages_ + count_; ++stage) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&stage->filled)), "r"(copies(coded)));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&stage->emptied)), "r"(kWarps));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ static int copies(bool coded) { return coded ? 2 * kBandRows : kBandRows; }

  __device__ __forceinline__ const Stage& ahead(int stages) const {
    return stages_[index_ + stages - (index_ + stages < count_ ? 0 : count_)];
  }

  // The whole warp calls these two, and each of its first lanes sees to one of the next `count` stages.
  __device__ __forceinline__ void wait_until_filled(int lane, int count) const {
    const int own = min(lane, count - 1);
    wait(ahead(own).filled, lap_ ^ (index_ + own < count_ ? 0 : 1));
    __syncwarp();
  }

  __device__ __forceinline__ void release(int lane, int count) {
    __syncwarp();
    if (lane < count) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&ahead(lane).emptied)) : "memory");
    advance(count);
  }

  __device__ __forceinline__ const Stage& next_empty() {
    const Stage& stage = stages_[index_];
    wait(stage.emptied, lap_ ^ 1);
    advance(1);
    return stage;
  }

 private:
  __device__ __forceinline__ static void wait(const uint64_t& barrier, uint32_t lap) {
    for (uint32_t done = 0; done == 0;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(&barrier)), "r"(lap)
                   : "memory");
    }
  }

  __device__ __forceinline__ void advance(int stages) {
    index_ += stages;
    lap_ ^= index_ < count_ ? 0 : 1;
    index_ -= index_ < count_ ? 0 : count_;
  }

  Stage* stages_;
  int count_;
  int index_ = 0;
  uint32_t lap_ = 0;
};

// Weights are read once, so they are the first to leave the L2 cache.
__device__ __forceinline__ void copy_into(const Stage& stage, const void* to, const void* from, int bytes) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "  mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "  cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&stage.filled))
      : "memory");
}

// Both ends are multiples of 16.
__device__ __forceinline__ void prefetch_range(const void* from, int64_t bytes) {
  if (from != nullptr && bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(static_cast<uint32_t>(bytes)));
}

// The keys and values that the block's attention starts with.
__device__ __forceinline__ void prefetch_past(const Program& program, int layer) {
  constexpr int64_t kMostBytes = 48 * 1024;
  const AttentionPlan& plan = program.plan;
  const int lane = threadIdx.x % kWarpSize;
  if (lane >= 2 || blockIdx.x >= program.shares) return;
  const Attention job = program.attention(layer);
  const KeyShare share(job, program.history, plan, 0, blockIdx.x / plan.splits, blockIdx.x % plan.splits, lane);
  const int64_t key_bytes = job.heads.size * size_of(plan.cache_type);
  const int64_t bytes = min((share.end - share.begin) * key_bytes, kMostBytes);
  prefetch_range(share.cached(job, program.history, lane).as<char>() + share.end * key_bytes - bytes, bytes);
}

__device__ __forceinline__ void fetch_phase(const Program& program, int layer, int phase, RingCursor& ring) {
  const PhaseShape& shape = program.shapes[phase];
  const Layer& tensors = program.layers[layer];
  const int lane = threadIdx.x % kWarpSize;
  const int64_t small_size = size_of(program.small_type);
  if (has_norm(phase) && lane < 2) prefetch_range(tensors.norms[phase / 2][lane], shape.columns * small_size);
  if (phase == kQkv && lane < 2) prefetch_range(tensors.head_norms[lane], program.heads.size * small_size);

  const int slices = stage_slices(program.bits);
  const int row_bytes = shape.columns / 8 * program.bits;
  const int stage_bytes = slices * kSliceColumns / 8 * program.bits;
  for (int band = 0; band < shape.own_bands(); ++band) {
    const int row = lane % kBandRows;
    const auto [part, index] = shape.own_row(band * kBandRows + row);
    const int matrix = first_matrix(phase) + part;
    const Floats bias{tensors.biases[matrix], program.small_type};
    if (bias && lane == 0) prefetch_to_l2((bias + index).data);
    const char* weights = tensors.weights[matrix] + int64_t{index} * row_bytes;
    const int64_t first_scale = int64_t{index} * shape.slices;
    const int skipped = static_cast<int>(first_scale % 4);
    for (int piece = 0; piece < shape.band_stages; ++piece) {
      const Stage& stage = ring.next_empty();
      // The scales' last piece may reach past their end, but not out of its own 16 bytes.
      const int scale_bytes = ceil_div(skipped + min(slices, shape.slices - piece * slices), 4) * 16;
      if (lane < kBandRows) {
        copy_into(stage, stage.weights[row], weights + piece * stage_bytes, min(stage_bytes, row_bytes - piece * stage_bytes));
      } else if (lane < RingCursor::copies(program.coding != Coding::kFloats)) {
        copy_into(stage, stage.scales[row], tensors.scales[matrix] + first_scale - skipped + piece * slices, scale_bytes);
      }
      __syncwarp();
    }
  }
}

__device__ __forceinline__ void fetch_all(const Program& program, RingCursor ring) {
  for (int layer = 0; layer < program.layer_count; ++layer) {
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      fetch_phase(program, layer, phase, ring);
      if (phase == kQkv) prefetch_past(program, layer);
    }
  }
}

}  // namespace opsmith::inference::persistent
