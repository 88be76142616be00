// All that a tile's epilogue needs beside its sums, in shared memory.
#pragma once

#include "common/packets.cuh"
#include "common/warp_gemm.cuh"
#include "cuda/gemm/device_code.cuh"
#include "cuda/gemm/problem.cuh"

namespace opsmith::inference::gemm {

struct alignas(128) TileConstants {
  float biases[kTileRows];
  float next_norm_weights[kTileRows];
  float factors[kMaxTileTokens];  // of each token's sums
  struct {
    int first_output;
    int rows_left;  // in its matrix
  } panels[2];
  int row_tile;
  int first_token;
  int begin;  // of the tile's tokens that this block finishes; a multiple of 4
  int end;

  // By three warps or more. It waits for the kernels before.
  __device__ __forceinline__ void fetch(const Problem& problem, const TileIndex& tile, int own_begin, int own_end,
                                        int warp, int warps) {
    const int index = lane_index() * 4;
    const Panel panel(problem.job.matrices, tile, index / kPanelRows);
    const Linear linear = panel.linear(problem);
    const int rows_left = static_cast<int>(linear.rows) - panel.first_row;
    const Floats from = warp == 1 ? linear.bias : warp == 2 ? problem.next_norm.weight : Floats{};
    const int row = index % kPanelRows;
    Quad values = from ? load_quad<false>(from, panel.first_row + row, rows_left - row) : Quad{};
    // A job's scale goes into its biases and its factors, and so costs the epilogue nothing.
    unrolled<4>([&](int at) {
      values.at[at] = warp == 1 ? values.at[at] * problem.job.scale : values.at[at] + problem.next_norm.offset;
    });
    if (warp == 1 || warp == 2) store_quad<true>({warp == 1 ? biases : next_norm_weights}, index, 4, values);
    if (warp == 0 && row == 0) panels[index / kPanelRows] = {panel.first_output, rows_left};
    if (warp == 0 && index == 0) {
      row_tile = tile.row_tile;
      first_token = tile.first_token;
      begin = own_begin;
      end = own_end;
    }
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int token = own_begin + warp * kWarpSize + lane_index(); token < own_end; token += warps * kWarpSize)
      factors[token] = problem.job.scale * factor_of(problem, tile.first_token + token);
  }

 private:
  __device__ __forceinline__ static float factor_of(const Problem& problem, int token) {
    if (problem.squares == nullptr) return problem.unscales == nullptr ? 1 : problem.unscales[token];
    constexpr int kAtOnce = 16;
    const int count = (problem.shape.k_tiles + 1) / 2;
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      const float* from = problem.squares + first * problem.shape.tokens + token;
      float parts[kAtOnce];
      unrolled<kAtOnce>([&](int at) { parts[at] = first + at < count ? from[at * problem.shape.tokens] : 0; });
      unrolled<kAtOnce>([&](int at) { squares += parts[at]; });
    }
    return problem.job.norm.scale(squares);
  }
};
static_assert(sizeof(TileConstants) == kConstantBytes);

}  // namespace opsmith::inference::gemm
