// The streamed GEMV's epilogue. Each warp sends its sums to the block of the cluster that finishes them.
#pragma once

#include "common/cluster.cuh"
#include "cuda/gemv/streamed/tiling.cuh"

namespace opsmith::inference::streamed {

inline constexpr int kMaxSplits = 8;

// For each tile of lines, the instruction's results for a tile's even and odd pairs of rows.
using Sums = float4[kLineTiles][2];

// An item is a token's sums for four rows of a tile.
struct alignas(16) Gathered {
  float biases[kWarps * 16];                              // for each row of the block
  float squares[kMaxSplits][kThreads / kSliceOctets][2];  // by block, half warp and token of its line

  // They follow: by block and warp split, then this block's items.
  __device__ __forceinline__ float4* items() { return reinterpret_cast<float4*>(this + 1); }

  OPSMITH_INLINE static int bytes(const Tiling& tiling) {
    return sizeof(Gathered) + (kWarps * 4 << tiling.tokens().shift) * sizeof(float4);
  }
};

OPSMITH_INLINE Count items_of_block(const Tiling& tiling) {
  return {tiling.tokens().shift + tiling.tiles().shift + 2 - tiling.splits.shift};
}

// It reads constants only.
__device__ __forceinline__ void fetch_biases(const Projection& job, const Tiling& tiling, const Part& part,
                                             Gathered& own) {
  if (threadIdx.x >= 16 << tiling.tiles().shift) return;
  const Row row = row_of(job.matrices, part.first_tile + threadIdx.x / 16, threadIdx.x % 16);
  own.biases[threadIdx.x] = row.matrix.bias ? row.matrix.bias.get(row.index) : 0.0F;
}

__device__ __forceinline__ void send_sums(const Projection& job, const Tiling& tiling, const Part& part,
                                          const Sums& sums, const float (&squares)[2], Gathered& own) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const Count items = items_of_block(tiling);
  const int sender = part.rank << tiling.warp_splits.shift | tiling.warp_splits.remainder(warp);
  const auto send = [&](int token, const float4& values) {
    const int item = (token << tiling.tiles().shift | tiling.warp_splits.quotient(warp)) * 4 + lane % 4;
    if (token < part.tokens)
      in_cluster_block(&own, items.quotient(item))->items()[sender << items.shift | items.remainder(item)] = values;
  };
#pragma unroll
  for (int tile = 0; tile < kLineTiles; ++tile) {
    const int line = tile * kTileLines + lane / 4;
    const auto& [even, odd] = sums[tile];
    if (tiling.line_tokens.shift == 0) {
      send(line, {even.x + even.z, even.y + even.w, odd.x + odd.z, odd.y + odd.w});
    } else {
      send(2 * line, {even.x, even.y, odd.x, odd.y});
      send(2 * line + 1, {even.z, even.w, odd.z, odd.w});
    }
  }
  if (!job.norm.weight) return;
  const float2 both{reduce_lanes(squares[0], Sum{}, 1, kSliceOctets), reduce_lanes(squares[1], Sum{}, 1, kSliceOctets)};
  if (lane % kSliceOctets < tiling.splits.value())
    *reinterpret_cast<float2*>(
        in_cluster_block(&own, lane % kSliceOctets)->squares[part.rank][threadIdx.x / kSliceOctets]) = both;
}

// Also the barrier after send_sums, which the first residuals are fetched ahead of.
__device__ __forceinline__ void finish(const Projection& job, const Tiling& tiling, const Part& part, Gathered& own) {
  const Count items = items_of_block(tiling);
  const int each = tile_outputs(job.matrices) / 4;
  const auto outputs = static_cast<int>(job.matrices.outputs());
  for (int first = 0; first < items.value(); first += kThreads) {
    const int place = first + threadIdx.x;
    const int item = part.rank << items.shift | place;
    const int token = tiling.tiles().quotient(item / 4);
    const int quad = tiling.tiles().remainder(item / 4) * 4 + item % 4;
    const int output = (part.first_tile * 4 + quad) * each;
    const int valid = place < items.value() && token < part.tokens ? min(each, outputs - output) : 0;
    const int64_t index = int64_t{part.first_token + token} * outputs + output;
    const Quad residual = job.residual == nullptr ? Quad{} : load_quad<false>(job.residual + index, valid);
    if (first == 0) synchronize_cluster(tiling.splits.value());
    if (valid <= 0) continue;

    Quad sum{};
#pragma unroll 4
    for (int sender = 0; sender < tiling.warp_splits.value() << tiling.splits.shift; ++sender)
      sum.add(reinterpret_bits<Quad>(own.items()[sender << items.shift | place]));
    if (job.norm.weight) {
      float squares = 0;
#pragma unroll 4
      for (int half_warp = tiling.line_tokens.quotient(token);
           half_warp < (kThreads / kSliceOctets) << tiling.splits.shift; half_warp += tiling.lines.value())
        squares += own.squares[half_warp / (kThreads / kSliceOctets)][half_warp % (kThreads / kSliceOctets)]
                              [tiling.line_tokens.remainder(token)];
      const float scale = job.norm.scale(squares);
      sum.multiply({scale, scale, scale, scale});
    }
    sum.add(load_quad<true>(own.biases + quad * 4, 4));
    if (job.matrices.gated) {
      sum = {activate(job.activation, sum.at[0]) * sum.at[2], activate(job.activation, sum.at[1]) * sum.at[3]};
    } else if (job.activation != Activation::kIdentity) {
#pragma unroll
      for (float& value : sum.at) value = activate(job.activation, value);
    }
    sum.add(residual);
    store_quad<false>(job.out, index, valid, sum);
  }
}

}  // namespace opsmith::inference::streamed
