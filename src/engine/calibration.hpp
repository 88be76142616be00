// Quantizes a loaded model's blocks again, by GPTQ. The samples go through one block at a time, whose floats are read
// from the checkpoint for that, so the device never holds more than one block at full width.
#pragma once

#include <vector>

#include "engine/model.hpp"
#include "engine/samples.hpp"
#include "engine/weights.hpp"
#include "model/checkpoint.hpp"

namespace opsmith::engine {

// Checks the user's samples, and cuts them into pieces that the model takes. Throws CallError.
Samples in_pieces(const Samples& samples, const model::Config& config);

struct Calibration {
  const model::Checkpoint& checkpoint;
  const std::vector<Weight>& weights;  // whose codes and scales are replaced
  const Model& model;
};

void calibrate(const Calibration& job, const Samples& samples, const OpProvider& provide, runtime::Allocator& allocator,
               const runtime::Resources& resources, const StageProgress& progress);

}  // namespace opsmith::engine
