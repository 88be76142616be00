// The producer: one thread fills the ring with TMA bulk copies, and prefetches norms, biases and keys into the L2
// cache.
#pragma once

#include "cuda/sm90/attention.cuh"

namespace opsmith::inference::sm90 {

// True for one lane. Under it the compiler issues a copy directly; otherwise it loops over lanes, at 100 cycles a copy.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Weights are read once, so they are the first to leave the L2 cache.
__device__ __forceinline__ void copy_into(const Stage& stage, const void* to, const void* from, int bytes) {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&stage.filled)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void expect_bytes(const Stage& stage, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&stage.filled)), "r"(bytes)
               : "memory");
}

// Both ends are multiples of 16.
__device__ __forceinline__ void prefetch_range(const void* from, int bytes) {
  if (from != nullptr && bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// The keys and values that the block's attention starts with, a page at a time, if a head's slots are contiguous.
__device__ __forceinline__ void prefetch_keys(const AttentionParts& parts, int layer) {
  constexpr int kMaxBytes = 48 * 1024;
  wait(parts.ready, 0);
  const KeySplit& own = parts.layers[layer].split;
  const CachedHead cached = own.cached;
  const auto bytes = static_cast<int>(own.size * size_of(parts.plan.cache_type));
  if (cached.slot_stride() != bytes) return;
  const int begin = max(own.begin, own.end - kMaxBytes / bytes);
#pragma unroll 1
  for (int end = own.end; end > begin;) {
    const int first = max(begin, end - 1 - cached.slot(end - 1));
    const char* keys = cached.key(first);
    prefetch_range(keys, (end - first) * bytes);
    prefetch_range(keys + cached.value_offset(), (end - first) * bytes);
    end = first;
  }
}

__device__ __forceinline__ void fetch_phase(const Program& program, int layer, int phase, RingCursor& ring) {
  const PhaseShape& shape = program.shapes[phase];
  const Layer& tensors = program.layers[layer];
  const auto small_size = static_cast<int>(size_of(program.small_type));
  for (int which = 0; has_norm(phase) && which < 2; ++which) {
    prefetch_range(tensors.norms[phase / 2][which], shape.columns * small_size);
    if (phase == kQkv) prefetch_range(tensors.head_norms[which], static_cast<int>(program.heads.size) * small_size);
  }

  const int scale_bytes = program.band_scale_bytes(shape.slices);
  const int row_bytes = shape.columns / 8 * program.bits;
  const int stage_bytes = program.stage_slices * kSliceColumns / 8 * program.bits;
#pragma unroll 1
  for (int band = 0; band < shape.own_bands(); ++band) {
    const auto [part, index] = shape.own_row(band * kBandRows);
    const int matrix = first_matrix(phase) + part;
    const Floats bias{tensors.biases[matrix], program.small_type};
    if (bias) prefetch_to_l2((bias + index).data);
    const char* weights = tensors.weights[matrix] + int64_t{index} * row_bytes;
    const float* scales = tensors.scales[matrix] + int64_t{index} * shape.slices;
#pragma unroll 1
    for (int piece = 0; piece < shape.band_stages; ++piece) {
      const Stage& stage = ring.next_empty(program.in_flight);
      const int bytes = min(stage_bytes, row_bytes - piece * stage_bytes);
      expect_bytes(stage, kBandRows * bytes + scale_bytes);
#pragma unroll
      for (int row = 0; row < kBandRows; ++row)
        copy_into(stage, stage.weights[row], weights + piece * stage_bytes + int64_t{row} * row_bytes, bytes);
      if (scale_bytes > 0) copy_into(stage, stage.scales(), scales, scale_bytes);
    }
  }
}

__device__ __forceinline__ void fetch_all(const Program& program, const AttentionParts& parts, RingCursor ring) {
  if (!is_elected()) return;
  for (int layer = 0; layer < program.layer_count; ++layer) {
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      fetch_phase(program, layer, phase, ring);
      if (phase == kQkv && blockIdx.x < program.attending_blocks) prefetch_keys(parts, layer);
    }
  }
}

}  // namespace opsmith::inference::sm90
