// The producer: one thread that keeps the ring full.
#pragma once

#include "cuda/sm90/gemm/block.cuh"

namespace opsmith::inference::gemm::sm90 {

struct Maps {
  TensorMap weights[Matrices::kMaxParts];
  TensorMap inputs[2];
};

// One thread's scalar code is slow, so the loop over k-tiles does little but add.
template <bool IsScaled>
__device__ __forceinline__ void produce(const Block& block, const Maps& maps) {
  const Shape& shape = block.problem.shape;
  const Tiling& tiling = block.tiling;
  const Matrices& matrices = block.problem.job.matrices;
  Barriers& barriers = block.barriers();
  const uint64_t weight_policy = cache_policy(shape.tokens <= tiling.tile_tokens);
  const uint64_t input_policy = cache_policy(false);
  const int stage_bytes = shape.stage_bytes(tiling.tile_tokens);
  const int own_token = block.side * tiling.tile_tokens / 2;
  const int own_inputs = 2 * shape.weight_panel_bytes() + own_token * kLineBytes;
  const bool column_major = matrices.parts[0].column_major;
  const int k_tile_pairs = kTileColumns / 16 * shape.weight_bits;  // of bytes
  const int2 step = column_major ? int2{0, kTileColumns} : int2{k_tile_pairs, 0};
  Cursor cursor;
#pragma unroll 1
  for (int unit = blockIdx.y; unit < tiling.units; unit += gridDim.y) {
    const TileIndex tile = block.tile(unit);
    const TensorMap* weights[2];
    int2 corners[2];
    unrolled<2>([&](int half) {
      const Panel panel(matrices, tile.row_tile, half);
      weights[half] = maps.weights + panel.part;
      const int2 first = column_major ? int2{panel.first_row / kPanelRows * k_tile_pairs, 0} : int2{0, panel.first_row};
      corners[half] = {first.x + block.k_tiles.first * step.x, first.y + block.k_tiles.first * step.y};
    });
    const auto load_weights = [&](int stage) {
      barriers.full[stage].commit(stage_bytes);
      unrolled<2>([&](int half) {
        char* to = block.ring + stage * stage_bytes + half * shape.weight_panel_bytes();
        int2& corner = corners[half];
        load_box(to, *weights[half], corner.x, corner.y, barriers.full[stage], weight_policy);
        if (IsScaled && shape.weight_bits == 32)
          load_box(to + kPanelBytes, *weights[half], corner.x + kLineBytes / 2, corner.y, barriers.full[stage],
                   weight_policy);
        corner = {corner.x + step.x, corner.y + step.y};
      });
    };
    int column = block.k_tiles.first * kTileColumns;
    const auto load_inputs = [&](int stage) {
      unrolled<IsScaled ? 2 : 1>([&](int part) {
        char* to = block.ring + stage * stage_bytes + own_inputs + part * tiling.tile_tokens * kLineBytes;
        if (tiling.sharers == 1)
          return load_box(to, maps.inputs[part], column, tile.first_token, barriers.full[stage], input_policy);
        multicast_box(to, maps.inputs[part], column, tile.first_token + own_token, barriers.full[stage],
                      3 << (block.rank - block.side));
      });
      column += kTileColumns;
    };

    // The first weights load while the kernel before still runs.
    int early = 0;
    if (unit == blockIdx.y) {
      early = min(tiling.stages, block.k_tiles.count);
#pragma unroll 1
      for (int stage = 0; stage < early; ++stage) load_weights(stage);
      wait_for_earlier_kernels();
#pragma unroll 1
      for (int stage = 0; stage < early; ++stage, cursor.advance(tiling.stages)) load_inputs(stage);
    }
#pragma unroll 1
    for (int index = early; index < block.k_tiles.count; ++index, cursor.advance(tiling.stages)) {
      barriers.empty[cursor.stage].wait(cursor.phase ^ 1);
      load_weights(cursor.stage);
      load_inputs(cursor.stage);
    }
  }
}

}  // namespace opsmith::inference::gemm::sm90
