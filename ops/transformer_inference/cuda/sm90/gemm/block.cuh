// What all the warps of a block know: its tiles, its place in its cluster, and its shared memory.
//
//     | stage 0 | stage 1 | stage 2 | staged sums | constants | barriers |
//
// A block with a single tile has more stages, and stages its sums over them.
#pragma once

#include "cuda/sm90/gemm/pipeline.cuh"

namespace opsmith::inference::gemm::sm90 {

struct Block {
  const Problem& problem;
  const Tiling& tiling;
  char* ring;
  int rank = blockIdx.x;                   // a row of the grid is a cluster
  int side = rank & (tiling.sharers - 1);  // among those that share inputs
  int split = rank >> (tiling.sharers - 1);
  KRange k_tiles{problem.shape, tiling, split};

  __device__ __forceinline__ TileIndex tile(int unit) const {
    const Shape& shape = problem.shape;
    TileIndex index(unit, (shape.row_tiles + tiling.sharers - 1) >> (tiling.sharers - 1), shape.tokens, tiling);
    index.row_tile = index.row_tile * tiling.sharers + side;
    return index;
  }

  __device__ __forceinline__ char* staged() const {
    return ring + kRingBytes - problem.shape.staged_bytes(tiling.tile_tokens);
  }
  __device__ __forceinline__ TileConstants& constants() const {
    return *reinterpret_cast<TileConstants*>(ring + kRingBytes);
  }
  __device__ __forceinline__ Barriers& barriers() const {
    return *reinterpret_cast<Barriers*>(ring + kRingBytes + kConstantBytes);
  }
};

}  // namespace opsmith::inference::gemm::sm90
