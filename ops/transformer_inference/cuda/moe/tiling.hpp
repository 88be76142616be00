// How a grouped GEMV is cut up: a pure function of its shape and of the GPU's size.
#pragma once

#include "cuda/gemv/tiling.hpp"

namespace opsmith::inference::moe {

// Of a group's inputs, unless its blocks convert those themselves.
inline constexpr int kGroupLines = 2 * gemv::kTileLines;

// The most that any routes give, if a group takes up to `group_slots`.
inline int max_groups(int experts, int slots, int group_slots) {
  const int chosen = std::min(experts, slots);
  return chosen + (slots - chosen) / group_slots;
}

// `shape` is one group's, and there are about so many. Where rows are short, a block spends much of its time starting
// and ending. So if a multiprocessor has the registers and the shared memory, it gets several, which cover for one
// another. Blocks of codes have more rows, so that they read no more inputs than weights.
inline gemv::Tiling tile(const gemv::Shape& shape, int groups, const GpuLimits& gpu) {
  constexpr int kMaxShortColumns = 2048;
  constexpr int kMinShareBytes = 64 << 10;
  const bool coded = shape.group_columns > 0;
  const int sharing = coded ? 2 : 3;
  const gemv::Choice choice{.block_rows = !coded                  ? 64
                                          : shape.converts_inputs ? 128
                                                                  : 256,
                            .splits = 1,
                            .producers = 2,
                            .consumers = coded ? 8 : 4,
                            .stage_columns = 0,
                            .shared_bytes = gpu.multiprocessor_shared_bytes / sharing - (4 << 10)};
  const bool has_room =
      choice.shared_bytes >= kMinShareBytes &&
      sharing * (choice.producers + choice.consumers) <= gemv::max_warps(shape.line_tiles(), gpu.architecture);
  // A single token's groups are known, and make one wave.
  if (has_room && shape.columns <= kMaxShortColumns && shape.lines > 2) {
    const gemv::Tiling tiling = gemv::fit(shape, choice, coded ? 40 << 10 : 20 << 10, gpu);
    if (tiling.slots > 0) return tiling;
  }
  return gemv::tile(shape, gpu, groups);
}

// For matrices side by side, of `columns` each, no stage of which may lie in two. It has no slots if none fits.
inline gemv::Tiling tile_side_by_side(const gemv::Shape& shape, int columns, const GpuLimits& gpu) {
  constexpr int kEarlyBytes = 80 << 10;  // with more, the inputs wait behind them
  const gemv::Tiling usual = gemv::tile(shape, gpu);
  const int step = gemv::min_stage_columns(shape);
  gemv::Choice choice{.block_rows = usual.block_rows,
                      .splits = 1,
                      .producers = 4,
                      .consumers = gemv::consumers_for(shape, usual.block_rows, gpu),
                      .stage_columns = std::min(columns, usual.stage_columns) / step * step,
                      .shared_bytes = gemv::max_shared_bytes(gpu)};
  for (; choice.stage_columns > 0; choice.stage_columns -= step) {
    if (columns % choice.stage_columns != 0) continue;
    gemv::Tiling tiling = gemv::lay_out(shape, choice, gpu);
    if (!gemv::fits(shape, tiling, gpu)) continue;
    tiling.shared_bytes = std::max(tiling.shared_bytes, gemv::min_shared_bytes(gpu));
    tiling.early_stages = std::clamp(kEarlyBytes / tiling.slot_bytes, 1, tiling.slots);
    return tiling;
  }
  return {};
}

}  // namespace opsmith::inference::moe
