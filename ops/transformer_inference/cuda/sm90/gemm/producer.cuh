// The producer: one thread that keeps the ring full.
#pragma once

#include "cuda/sm90/gemm/block.cuh"

namespace opsmith::inference::gemm::sm90 {

struct Maps {
  TensorMap weights[Matrices::kMaxParts];
  TensorMap inputs[kMaxTileTokens / kTokenStep];  // each part's, for each width that a tile may have, widest first

  OPSMITH_INLINE static unsigned first_input(const Tiling& tiling, int width) {
    return static_cast<unsigned>(tiling.tile_tokens - width) / kTokenStep;
  }
};

// One thread's scalar code is slow, so the loop over k-tiles does little but add.
template <bool IsScaled>
__device__ __forceinline__ void produce(const Block& block, Schedule schedule, const Maps& maps) {
  const Shape& shape = block.problem.shape;
  const Tiling& tiling = block.tiling;
  const Matrices& matrices = block.problem.job.matrices;
  Barriers& barriers = block.barriers();
  const uint64_t weight_policy = cache_policy(shape.tokens <= shape.groups * tiling.tile_tokens);
  const int stage_bytes = shape.stage_bytes(tiling.tile_tokens);
  const bool column_major = matrices.parts[0].column_major;
  const int k_tile_pairs = kTileColumns / 16 * shape.weight_bits;  // of bytes
  const int2 step = column_major ? int2{0, kTileColumns} : int2{k_tile_pairs, 0};
  Cursor cursor;
#pragma unroll 1
  for (; !schedule.is_done(); schedule.advance()) {
    const Work work = block.work(schedule);
    const KRange& k_tiles = work.k_tiles;
    const TileIndex tile = block.tile(work.unit);
    const int width = block.width(work.unit);
    WeightBox boxes[2];
    unrolled<2>([&](int half) {
      const Panel panel(matrices, tile, half);
      const int2 first = column_major ? int2{panel.first_row / kPanelRows * k_tile_pairs, 0} : int2{0, panel.first_row};
      const int64_t distance = !shape.is_grouped() ? 0
                                                   : panel.linear(block.problem).weight.as<char>() -
                                                         matrices.parts[panel.part].weight.as<char>();
      boxes[half] = {maps.weights + panel.part, first.x + k_tiles.first * step.x, first.y + k_tiles.first * step.y,
                     static_cast<uint64_t>(distance)};
    });
    const int loaded_bytes = shape.stage_bytes(width);
    const auto load_weights = [&](int stage) {
      barriers.full[stage].commit(loaded_bytes);
      unrolled<2>([&](int half) {
        char* to = block.ring + stage * stage_bytes + half * shape.weight_panel_bytes();
        WeightBox& box = boxes[half];
        box.load(to, barriers.full[stage], weight_policy);
        if (IsScaled && shape.weight_bits == 32)
          box.load(to + kPanelBytes, barriers.full[stage], weight_policy, kLineBytes / 2);
        box.pair += step.x;
        box.line += step.y;
      });
    };
    const TensorMap* inputs = maps.inputs + Maps::first_input(tiling, width);
    const int own_token = block.side * width / 2;
    const int own_inputs = 2 * shape.weight_panel_bytes() + own_token * kLineBytes;
    int column = k_tiles.first * kTileColumns;
    const auto load_inputs = [&](int stage) {
      unrolled<IsScaled ? 2 : 1>([&](int part) {
        char* to = block.ring + stage * stage_bytes + own_inputs + part * tiling.tile_tokens * kLineBytes;
        if (tiling.multicast == 1) return load_box(to, inputs[part], column, tile.first_token, barriers.full[stage]);
        multicast_box(to, inputs[part], column, tile.first_token + own_token, barriers.full[stage],
                      3 << (block.rank - block.side));
      });
      column += kTileColumns;
    };

    // The other warps have initialised the barriers meanwhile. The first weights load while the kernel before still
    // runs.
    int early = 0;
    if (schedule.number() == 0) {
      synchronize_block();
      early = min(tiling.stages, k_tiles.count);
#pragma unroll 1
      for (int stage = 0; stage < early; ++stage) load_weights(stage);
      if (tiling.multicast > 1) wait_in_cluster();
      wait_for_earlier_kernels();
#pragma unroll 1
      for (int stage = 0; stage < early; ++stage, cursor.advance(tiling.stages)) load_inputs(stage);
    }
#pragma unroll 1
    for (int index = early; index < k_tiles.count; ++index, cursor.advance(tiling.stages)) {
      barriers.empty[cursor.stage].wait(cursor.phase ^ 1);
      load_weights(cursor.stage);
      load_inputs(cursor.stage);
    }
  }
}

}  // namespace opsmith::inference::gemm::sm90
