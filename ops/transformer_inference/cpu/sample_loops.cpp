#include "cpu/sample_loops.hpp"

#include "common/simd_math.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using inference::kChunkTokens, inference::ScoreChunk;

// Calls visit(index, vector) on `count` values. The last vector is padded with minus infinity.
template <class Element, class Visit>
OPSMITH_INLINE void for_each_padded(const Element* values, int32_t count, Visit visit) {
  int32_t index = 0;
  for (; index + kLanes <= count; index += kLanes) visit(index, load(values + index));
  if (index == count) return;
  float padded[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    padded[lane] = index + lane < count ? widen(values[index + lane]) : -INFINITY;
  visit(index, load(padded));
}

float largest(Floats values, int32_t count) {
  Vector best = splat(-INFINITY);
  Vector positive_sum = splat(0);  // which NaN, and nothing else, turns into NaN
  with_element(values.type, [&](auto element) {
    for_each_padded(values.as<decltype(element)>(), count, [&](int32_t /*index*/, Vector vector) {
      best = maximum(best, vector);
      positive_sum = add(positive_sum, maximum(splat(0), vector));
    });
  });
  if (const float total = sum(positive_sum); !(total >= 0)) return total;
  float lanes[kLanes];
  store(lanes, best);
  float result = -INFINITY;
  for (const float lane : lanes) result = lane > result ? lane : result;
  return result;
}

void divide_logits(Floats logits, inference::Divisor temperature, float* scores, int32_t count) {
  with_element(logits.type, [&](auto element) {
    const auto* from = logits.as<decltype(element)>();
    int32_t index = 0;
    for (; index + kLanes <= count; index += kLanes)
      store(scores + index, divide(load(from + index), splat(temperature.value)));
    for (; index < count; ++index) scores[index] = temperature.divide(widen(from[index]));
  });
}

// Fills whole vectors.
OPSMITH_INLINE void store_weights(const ScoreChunk& chunk, float best, float* weights) {
  for_each_padded(chunk.scores, chunk.count, [&](int32_t index, Vector scores) {
    store(weights + index, exponential(add(scores, splat(-best))));
  });
}

void add_to_tally(const ScoreChunk& chunk, float best, float score, inference::Tally& tally) {
  float weights[kChunkTokens];
  store_weights(chunk, best, weights);
  int32_t above = 0;
  int32_t ties = 0;
  for (int32_t index = 0; index < chunk.count; ++index) {
    const float own = chunk.scores[index];
    const float weight = weights[index];
    weights[index] = own > score ? weight : 0.0F;
    above += own > score ? 1 : 0;
    ties += own == score ? 1 : 0;
  }
  Vector mass = splat(0);
  for (int32_t index = 0; index < chunk.count; index += kLanes) mass = add(mass, load(weights + index));
  tally = {tally.mass_above + sum(mass), tally.above + above, tally.ties + ties};
}

bool may_win(const ScoreChunk& chunk, float best, float lowest, const inference::Noise& noise, float highest,
             float* weights) {
  store_weights(chunk, best, weights);
  for (int32_t index = 0; index < chunk.count; ++index) {
    const float weight = weights[index];
    weights[index] = chunk.scores[index] >= lowest ? weight : -INFINITY;
  }
  int32_t contenders = 0;
  if (noise.given != nullptr) {
    for (int32_t index = 0; index < chunk.count; ++index)
      contenders += weights[index] / noise.at(chunk.first + index) > highest ? 1 : 0;
  } else {
    for (int32_t index = 0; index < chunk.count; ++index)
      contenders += weights[index] >= highest * noise.uniform(chunk.first + index) ? 1 : 0;
  }
  return contenders > 0;
}

}  // namespace

const inference::SamplingLoops& sampling_loops() {
  static constexpr inference::SamplingLoops kLoops{largest, divide_logits, add_to_tally, may_win};
  return kLoops;
}

}  // namespace opsmith::OPSMITH_ISA
