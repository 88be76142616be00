// A warp multiplies its slices of the input by all the block's rows. With two warps to a scheduler, every instruction
// here costs several cycles of a step's critical path, so there are few branches.
#pragma once

#include "cuda/sm90/inputs.cuh"
#include "cuda/sm90/ring.cuh"

namespace opsmith::inference::sm90 {

// The stages that a warp takes into registers at a time. The first are there before the input is.
inline constexpr int kHeldStages = 4;

// A lane's weights of one stage.
template <class Stored>
struct HeldStage {
  static constexpr int kSlices = stage_slices(Stored::kBits) / kWarps;

  typename Stored::Share shares[kSlices];
  float scale;  // of the slice that has the lane's number within its row

  // What lies past the row's end is left over from other rows.
  __device__ __forceinline__ void take(const Thread& thread, const Stage& stage, int first_slice, int slices) {
    const int row = thread.lane / 4;
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      const int slice = thread.warp + index * kWarps;
      shares[index].fetch(thread.lane % 4, kSliceColumns, [&](auto words, bool, int byte) {
        return *reinterpret_cast<const decltype(words)*>(stage.weights[row] + slice * Stored::kSliceBytes + byte);
      });
    }
    if constexpr (Stored::kCoded)
      scale =
          stage.scales()[row * slices + min(first_slice + thread.warp + thread.lane % kSlices * kWarps, slices - 1)];
  }

  // Leftover floats may not be numbers, so inputs of zero would not cancel them.
  __device__ __forceinline__ void keep_columns(int columns) {
#pragma unroll
    for (int word = 0; word < Stored::kBits; ++word) {
      if (!Stored::kCoded && word / 4 * 32 >= columns) shares[0].words[word] = 0;
    }
  }

  // A row's first lane gets the sum of its even pairs, and its second lane that of the odd ones.
  __device__ __forceinline__ float multiply(int lane, const TokenSlice* inputs, int slices) const {
    using Operand = typename Stored::Operand;
    float sum = 0;
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      const TokenSlice& own = inputs[index * kWarps];
      float4 products = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 x = own.columns[half][lane / 4 % 4][lane % 4];
        multiply_add<Operand>(products, shares[index].octet(2 * half), x.x, x.y);
        multiply_add<Operand>(products, shares[index].octet(2 * half + 1), x.z, x.w);
      }
      float part = lane % 2 == 0 ? products.x + products.y : products.z + products.w;
      if constexpr (Stored::kCoded) part *= __shfl_sync(kAllLanes, scale, index, 4);
      if constexpr (std::is_same_v<Operand, Float16>) part *= own.unscale;
      sum += index * kWarps < slices ? part : 0.0F;
    }
    return sum;
  }
};

// Leaves the warp's part of each row's sum in the scratch. The stages past the last are multiplied too, into spare
// rows.
template <class Stored>
__device__ __forceinline__ void multiply_rows(const Thread& thread, const PhaseShape& shape, const Norm& norm,
                                              const float* x, const Scratch& scratch, RingCursor& ring) {
  constexpr int kStageSlices = stage_slices(Stored::kBits);
  const int slices = shape.slices;
  const int columns = shape.columns;
  const int stages = shape.own_bands() * shape.band_stages;
  float* row_sum = scratch.sums + thread.lane / 4 * kWarps + thread.warp;
  // Registers do not hold both the stages and a wide norm's weights.
  const bool is_wide_norm = norm.weight && columns > kWarps * kSliceColumns;
  if (is_wide_norm) receive<Stored, kReceivedSlices>(thread, x, columns, norm, scratch);
  float sum = 0;
  int next_slice = 0;
#pragma unroll 1
  for (int first = 0; first < stages; first += kHeldStages) {
    HeldStage<Stored> held[kHeldStages];
    int starts[kHeldStages];
    const int count = min(kHeldStages, stages - first);
    ring.wait_until_filled(thread.lane, count);
#pragma unroll
    for (int index = 0; index < kHeldStages; ++index) {
      held[index].take(thread, ring.ahead(index), next_slice, slices);
      starts[index] = next_slice;
      next_slice = next_slice + kStageSlices < slices ? next_slice + kStageSlices : 0;
    }
    ring.release(thread.lane, count);
    if (!Stored::kCoded && columns % kSliceColumns != 0) {
#pragma unroll
      for (int index = 0; index < kHeldStages; ++index)
        held[index].keep_columns(columns - (starts[index] + thread.warp) * kSliceColumns);
    }
    if (first == 0 && !is_wide_norm) {
      if (columns <= kWarps * kSliceColumns) {
        receive<Stored, 1>(thread, x, columns, norm, scratch);
      } else {
        receive<Stored, kReceivedSlices>(thread, x, columns, {}, scratch);
      }
    }

    float parts[kHeldStages];
#pragma unroll
    for (int index = 0; index < kHeldStages; ++index) {
      const int slice = starts[index] + thread.warp;
      const float half = held[index].multiply(thread.lane, scratch.inputs + slice, slices - slice);
      parts[index] = half + __shfl_xor_sync(kAllLanes, half, 1);
    }
#pragma unroll
    for (int index = 0; index < kHeldStages; ++index) {
      sum = starts[index] == 0 ? parts[index] : sum + parts[index];
      if (thread.lane % 4 == 0) *row_sum = sum;
      if (starts[index] + kStageSlices >= slices) row_sum += kBandRows * kWarps;
    }
  }
}

}  // namespace opsmith::inference::sm90
