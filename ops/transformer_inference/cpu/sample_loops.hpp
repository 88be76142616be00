// Sampling's inner loops, compiled once for each instruction set.
#pragma once

#include "common/isa_dispatch.hpp"
#include "sampling_rules.hpp"

namespace opsmith {
namespace inference {

inline constexpr int32_t kChunkTokens = 256;

// Up to kChunkTokens of a row's scores.
struct ScoreChunk {
  const float* scores;
  int32_t first;  // the token of scores[0]
  int32_t count;
};

struct SamplingLoops {
  // NaN if any is.
  float (*largest)(Floats values, int32_t count);
  void (*divide)(Floats logits, Divisor temperature, float* scores, int32_t count);
  // Adds to `tally`.
  void (*tally)(const ScoreChunk& chunk, float best, float score, Tally& tally);
  // Stores the weights, with minus infinity below `lowest`, in kChunkTokens floats. False if no token's draw can be
  // above `highest`, which is found without the logarithm that the noise takes.
  bool (*may_win)(const ScoreChunk& chunk, float best, float lowest, const Noise& noise, float highest, float* weights);
};

}  // namespace inference

OPSMITH_DECLARE_FOR_EACH_ISA(const inference::SamplingLoops& sampling_loops();)

}  // namespace opsmith
