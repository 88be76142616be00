// What the GEMV's kernels are given. Whatever the host can work out is worked out here, since a warp's every
// instruction between two kernels costs several cycles of the step.
#pragma once

#include "common/launch.cuh"
#include "cuda/gemv/epilogue.cuh"
#include "cuda/gemv/gemv.cuh"
#include "cuda/gemv/prologue.cuh"

namespace opsmith::inference::gemv {

// The copy of a stage's weights, scales or inputs: some lines of pieces, in Passes. The matrix's columns run along the
// lines, or across them if it is column-major. Past their extent, which is in bytes or in lines, come zeros.
struct CopyPattern {
  int64_t pitch;  // of the lines, in global memory
  int64_t pass_step;
  int64_t stage_step;
  int shared_pitch;
  int shared_pass_step;
  int piece_bytes;  // 4 or 16
  int line_shift;   // of the threads that share a line
  int pass_shift;   // of the lines in a pass, or if passes run along, of its bytes
  int extent;
  int stage_extent;
  int pass_extent;
  bool passes_run_along;
  bool across;
};

struct Part {
  const char* weights;
  const char* scales;
  Floats bias{};
  int rows;
  int first_block;  // past the last for the matrix that a gate multiplies, which has the gate's blocks
  int first_output;
};

// The start of each row of the next projection's first matrix, or of both if it is gated. A kernel brings that into the
// L2 cache when its own weights have arrived, so that the memory has work until the next kernel asks for any.
struct Upcoming {
  static constexpr int kPieceBytes = 128;

  const char* weights[2];
  int64_t pitch;
  int rows;
  int row_shift;    // of a row's pieces
  int block_rows;   // that a block brings
  int half_blocks;  // that bring a matrix's: the last to start
  int blocks;
};

// Which of x's rows each token has. An index out of range takes the last row.
struct RowChoice {
  const int32_t* rows = nullptr;  // without, the token's own number
  uint32_t last = UINT32_MAX;

  __device__ __forceinline__ int of(int token) const {
    return static_cast<int>(min(static_cast<uint32_t>(rows == nullptr ? token : __ldcg(rows + token)), last));
  }
};

struct Problem {
  Tiling tiling;
  int stages;
  Part parts[Matrices::kMaxParts]{};  // NOLINT(bugprone-invalid-enum-default-initialization): Floats has a default
  CopyPattern weight_copies{};
  CopyPattern scale_copies{};
  CopyPattern input_copies{};
  Coding coding;
  Type weight_type;
  int group_shift;
  uint32_t zero_point_mask;
  int tokens;
  int span_bytes;
  int column_shift;  // of the column warps
  int token_shift;   // of the consumer warps that convert a token
  int quad_shift;    // of the threads that finish a token
  Prologue prologue;
  const char* lines = nullptr;     // the inputs as the prologue leaves them; null if blocks do that themselves
  const float* squares = nullptr;  // beside `lines`, for an RMSNorm: [tokens, square_count]
  int square_count = 0;
  Epilogue epilogue;  // with split-K, it only stores partial sums: [splits, tokens, outputs]
  Upcoming upcoming{};
};

Problem problem_of(const Plan& plan, const GpuLimits& gpu);

// About `bytes` of the matrices, shared among so many blocks.
Upcoming upcoming_of(const Matrices& next, int bytes, int blocks, const Tiling& own);

// Does the prologue for any number of tokens, and points the problem to its lines.
void launch_prologue(const Launcher& launcher, const Plan& plan, int64_t tokens, const RowChoice& rows, float* room,
                     Problem& problem);
// In floats, a multiple of 4.
int64_t prologue_workspace(const Matrices& matrices, int64_t tokens);

void launch_kernel(const Launcher& launcher, const Problem& problem);

// For any size and alignment.
void launch_fallback(const Launcher& launcher, const Matrices& matrices, const Prologue& prologue,
                     const Epilogue& epilogue, int64_t tokens);

}  // namespace opsmith::inference::gemv
