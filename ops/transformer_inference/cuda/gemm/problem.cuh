// What every GEMM kernel is given: a projection, whose inputs have become 16-bit numbers.
#pragma once

#include "common/launch.cuh"
#include "cuda/gemm/tiling.hpp"
#include "experts.hpp"
#include "jobs.hpp"

namespace opsmith::inference::gemm {

// An RMSNorm with no kernel of its own. The GEMM that writes its input x also writes x times its weight, and the sums
// of x's squares. The GEMM after it multiplies the former, and its epilogue scales each token by the latter.
struct FusedNorm {
  Floats weight;
  float offset = 0;
  Bfloat16* weighted = nullptr;  // [tokens, width]. float16 would lack the range
  float* squares = nullptr;      // [width / kTileRows, tokens], rounded up
};

// The epilogues that a 16-bit model's blocks have. All are vectorised.
enum class Ending : uint8_t {
  kAny,
  kWidened,    // to float32
  kResidual,   // added, in float32
  kActivated,  // by a Logistic or by nothing, in the model's type
  kGated,      // by a Logistic, likewise
};

// What a grouped GEMM has beside a Projection of the first expert's matrices, with a token for each slot.
struct Grouping {
  ExpertMatrices matrices{};  // NOLINT(bugprone-invalid-enum-default-initialization): Floats has a default
  const int64_t* ends = nullptr;
  const int32_t* slot_tokens = nullptr;
  int x_rows = 0;
  // What launch_tile_list writes: the tiles in the order in which they run, and their number.
  TileIndex* tiles = nullptr;
  int* tile_count = nullptr;
};

struct Problem {
  Projection job;
  Shape shape;
  Floats inputs;            // [input parts, tokens, input_pitch], float16 or bfloat16
  int input_pitch = 0;      // a multiple of 8. Past the matrix's columns, the inputs are zero
  bool vectorised = false;  // whether any four outputs from a multiple of four on can be moved as one vector
  Ending ending = Ending::kAny;
  float* unscales = nullptr;       // optional; what each token's sums are multiplied by
  const float* squares = nullptr;  // if the job's own norm is a FusedNorm
  FusedNorm next_norm{};           // optional
  Grouping grouping{};

  // The model's.
  OPSMITH_INLINE Type staged_type() const {
    return shape.input_parts == 2 ? Type::kFloat32 : shape.is_scaled ? Type::kBfloat16 : inputs.type;
  }
};

OPSMITH_INLINE int panels_of(const Linear& linear) { return ceil_div(static_cast<int>(linear.rows), kPanelRows); }

// Half a tile: 64 rows of one matrix. A gated tile has the same rows of the gate and of the matrix that it multiplies.
// Otherwise panels go through one matrix after another, and the last may lie past the end.
struct Panel {
  int part = 0;
  int first_row;
  int first_output = 0;
  int expert;

  __device__ __forceinline__ Panel(const Matrices& matrices, const TileIndex& tile, int half) : expert(tile.expert) {
    int index = matrices.gated ? tile.row_tile : 2 * tile.row_tile + half;
    if (matrices.gated) part = half;
#pragma unroll
    for (int earlier = 0; earlier + 1 < Matrices::kMaxParts; ++earlier) {
      const Linear& linear = matrices.parts[earlier];
      if (matrices.gated || earlier + 1 >= matrices.count || index < panels_of(linear)) break;
      index -= panels_of(linear);
      first_output += static_cast<int>(linear.rows);
      ++part;
    }
    first_row = index * kPanelRows;
    first_output += first_row;
  }

  __device__ __forceinline__ Linear linear(const Problem& problem) const {
    return problem.shape.is_grouped() ? problem.grouping.matrices.of(expert, part) : problem.job.matrices.parts[part];
  }
};

// Writes `problem.inputs` and, if there are any, its `unscales`.
void launch_prologue(const Launcher& launcher, const Problem& problem);

// Lists a grouped GEMM's tiles, with `row_tiles` for each range of tokens. See tile_of_group for `step`.
void launch_tile_list(const Launcher& launcher, const Problem& problem, const Tiling& tiling, int row_tiles, int step);

namespace portable {

// With split-K, `partial_sums` has room for each split's whole tiles.
void launch(Launcher launcher, const Problem& problem, const Tiling& tiling, float* partial_sums);

}  // namespace portable
}  // namespace opsmith::inference::gemm
