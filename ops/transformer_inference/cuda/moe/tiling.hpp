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

}  // namespace opsmith::inference::moe
