// What every GEMM kernel is given: a projection, whose inputs the prologue has turned into 16-bit numbers.
#pragma once

#include "common/launch.cuh"
#include "cuda/gemm/tiling.hpp"
#include "jobs.hpp"

namespace opsmith::inference::gemm {

struct Problem {
  Projection job;
  Shape shape;
  Floats inputs;    // [input parts, tokens, input_pitch], float16 or bfloat16
  int input_pitch;  // a multiple of 8. Past the matrix's columns, the inputs are zero
  float* unscales;  // optional; what each token's sums are multiplied by
  bool vectorised;  // whether any four outputs from a multiple of four on can be moved as one vector
};

OPSMITH_INLINE int panels_of(const Linear& linear) { return ceil_div(static_cast<int>(linear.rows), kPanelRows); }

// Half a tile: 64 rows of one matrix. A gated tile has the same rows of the gate and of the matrix that it multiplies.
// Otherwise panels go through one matrix after another, and the last tile's second may lie past the end.
struct Panel {
  int part = 0;
  int first_row;
  int first_output = 0;

  __device__ __forceinline__ Panel(const Matrices& matrices, int row_tile, int half) {
    int index = matrices.gated ? row_tile : 2 * row_tile + half;
    if (matrices.gated) part = half;
#pragma unroll 1
    for (; !matrices.gated && part + 1 < matrices.count && index >= panels_of(matrices.parts[part]); ++part) {
      index -= panels_of(matrices.parts[part]);
      first_output += static_cast<int>(matrices.parts[part].rows);
    }
    first_row = index * kPanelRows;
    first_output += first_row;
  }
};

// Writes `problem.inputs` and, if there are any, its `unscales`.
void launch_prologue(const Launcher& launcher, const Problem& problem);

// The portable kernel. With split-K, `partial_sums` has room for each split's whole tiles.
void launch_mma(Launcher launcher, const Problem& problem, const Tiling& tiling, float* partial_sums);

}  // namespace opsmith::inference::gemm
