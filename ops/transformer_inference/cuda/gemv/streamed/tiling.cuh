// How a streamed GEMV is shared out.
#pragma once

#include "cuda/weight_codec.cuh"
#include "jobs.hpp"

namespace opsmith::inference::streamed {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;

// A line is two rows of the instruction's A operand: one token's leading bits and remainders, or two rounded tokens.
inline constexpr int kTileLines = 8;
inline constexpr int kLineTiles = 2;
inline constexpr int kMaxLines = kLineTiles * kTileLines;

// A warp's tile is 16 weight rows. A gated one has 8 rows of the gate and the same rows of the other matrix.
OPSMITH_INLINE int tile_outputs(const Matrices& matrices) { return matrices.gated ? 8 : 16; }

// A power of two.
struct Count {
  int shift = 0;

  OPSMITH_INLINE int value() const { return 1 << shift; }
  OPSMITH_INLINE int quotient(int number) const { return number >> shift; }
  OPSMITH_INLINE int remainder(int number) const { return number & (value() - 1); }
};

struct Tiling {
  Count lines;        // of a block
  Count line_tokens;  // 2 if the inputs are rounded
  Count warp_splits;  // warps that share a tile's columns
  Count splits;       // blocks that do, as a cluster
  bool is_laid_out;   // by a kernel before; shared memory then holds two chunks
  int token_groups;
  int block_slices;
  int chunk_slices;  // that shared memory holds at once; a multiple of twice warp_splits, or all

  OPSMITH_INLINE Count tokens() const { return {lines.shift + line_tokens.shift}; }
  OPSMITH_INLINE Count tiles() const { return {3 - warp_splits.shift}; }
};

// A block's part of the product.
struct Part {
  int rank;  // in its cluster
  int first_token;
  int tokens;
  int first_tile;
  int first_slice;
  int end_column;

  // Neighbouring clusters take the same rows for other tokens, and so find them in the cache.
  __device__ __forceinline__ Part(const Projection& job, const Tiling& tiling) {
    const int cluster = tiling.splits.quotient(blockIdx.x);
    rank = tiling.splits.remainder(blockIdx.x);
    first_token = cluster % tiling.token_groups << tiling.tokens().shift;
    tokens = min(tiling.tokens().value(), static_cast<int>(job.tokens) - first_token);
    first_tile = cluster / tiling.token_groups << tiling.tiles().shift;
    first_slice = rank * tiling.block_slices;
    end_column = min(static_cast<int>(job.matrices.columns()), (first_slice + tiling.block_slices) * kSliceColumns);
  }
};

struct Row {
  const Linear& matrix;
  int index;
};

// A tile's row number `row`. Each four are neighbouring outputs, or two of the gate's and two of the other matrix's.
// Rows past the end repeat the last.
__device__ __forceinline__ Row row_of(const Matrices& matrices, int tile, int row) {
  const int output = tile * tile_outputs(matrices) + (matrices.gated ? row / 4 * 2 + row % 2 : row);
  int index = min(output, static_cast<int>(matrices.outputs()) - 1);
  int part = matrices.gated ? row / 2 % 2 : 0;
  for (; index >= matrices.parts[part].rows; ++part) index -= static_cast<int>(matrices.parts[part].rows);
  return {matrices.parts[part], index};
}

}  // namespace opsmith::inference::streamed
