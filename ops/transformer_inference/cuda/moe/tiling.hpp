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

// `shape` is one group's, and there are about so many.
inline gemv::Tiling tile(const gemv::Shape& shape, int groups, const GpuLimits& gpu) {
  return gemv::tile(shape, gpu, groups);
}

// For matrices side by side, of `columns` each, no stage of which may lie in two. It has no slots if none fits.
inline gemv::Tiling tile_side_by_side(const gemv::Shape& shape, int columns, const GpuLimits& gpu) {
  const gemv::Tiling usual = gemv::tile(shape, gpu);
  const int step = gemv::min_stage_columns(shape);
  gemv::Choice choice{.block_rows = usual.block_rows,
                      .splits = 1,
                      .producers = 4,
                      .consumers = gemv::consumers_for(shape, gpu),
                      .stage_columns = std::min(columns, usual.stage_columns) / step * step,
                      .shared_bytes = gemv::max_shared_bytes(gpu)};
  for (; choice.stage_columns > 0; choice.stage_columns -= step) {
    if (columns % choice.stage_columns != 0) continue;
    gemv::Tiling tiling = gemv::lay_out(shape, choice, gpu);
    if (!gemv::fits(shape, tiling, gpu)) continue;
    tiling.shared_bytes = std::max(tiling.shared_bytes, gemv::min_shared_bytes(gpu));
    tiling.early_stages = std::min(tiling.slots, usual.early_stages * usual.stage_columns / choice.stage_columns);
    return tiling;
  }
  return {};
}

}  // namespace opsmith::inference::moe
