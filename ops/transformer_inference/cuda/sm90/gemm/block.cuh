// What all the warps of a block know: its tiles, its place in its cluster, and its shared memory.
//
//     | stage 0 | stage 1 | stage 2 | staged sums | constants | barriers |
//
// A block with a single tile has more stages, and stages its sums over them.
#pragma once

#include "cuda/sm90/gemm/pipeline.cuh"
#include "cuda/sm90/gemm/schedule.hpp"

namespace opsmith::inference::gemm::sm90 {

struct Block {
  const Problem& problem;
  const Tiling& tiling;
  char* ring;
  char* partial_sums;
  int rank = blockIdx.x;                     // a row of the grid is a cluster
  int side = rank & (tiling.multicast - 1);  // among those that share inputs
  int split = rank >> (tiling.multicast - 1);

  __device__ __forceinline__ Work work(const Schedule& schedule) const {
    return schedule.work({problem.shape, tiling, split});
  }

  // By a whole warp. A grouped GEMM can load nothing until its tiles are listed.
  __device__ __forceinline__ int units() const {
    if (!problem.shape.is_grouped()) return tiling.units;
    wait_for_earlier_kernels();
    return __shfl_sync(kAllLanes, *problem.grouping.tile_count, 0);
  }

  __device__ __forceinline__ TileIndex tile(int unit) const {
    const Shape& shape = problem.shape;
    const unsigned row_units = (shape.row_tiles + tiling.multicast - 1) >> (tiling.multicast - 1);
    TileIndex index =
        shape.is_grouped() ? problem.grouping.tiles[unit] : TileIndex(unit, row_units, shape.tokens, tiling);
    index.row_tile = index.row_tile * tiling.multicast + side;
    return index;
  }

  // How many tokens are loaded and multiplied. Those past the tile's own are another expert's, or zeros.
  __device__ __forceinline__ int width(int unit) const {
    if (!problem.shape.is_grouped()) return tiling.tile_tokens;
    const int step = token_step(problem.shape);
    return (problem.grouping.tiles[unit].tokens + step - 1) & -step;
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
