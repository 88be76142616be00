// Text for calibration that a model writes by itself, so that its user need bring none.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "engine/model.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace opsmith::engine {

// A list of token ids each.
using Samples = std::vector<std::vector<int32_t>>;

// `stage` names a part of some long work. It may throw to cancel the work.
using StageProgress = std::function<void(const char* stage, int64_t done, int64_t total)>;

// Longer samples are cut into pieces of this length, or of the model's.
inline constexpr int64_t kMaxSampleLength = 2048;
inline constexpr int64_t kMaxCalibrationTokens = int64_t{1} << 20;

// Drawn at temperature 1 from fixed seeds, so they repeat on one device. A wider model writes more. Throws CallError.
Samples write_samples(const Model& model, std::shared_ptr<runtime::Allocator> allocator,
                      const runtime::Resources& resources, const StageProgress& progress);

}  // namespace opsmith::engine
