// The loops over a tile have a fixed length and no dependence between elements, so the compiler vectorises them.
#include "cpu/kernels.hpp"

#include "cpu/tile.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using namespace optimizer;

template <Rule Chosen>
OPSMITH_INLINE void update_tile(const Coefficients& with, const float* __restrict grad, float* __restrict param,
                                float* __restrict first, float* __restrict second, float* __restrict peak) {
  for (int at = 0; at < kTile; ++at) update<Chosen>(with, grad[at], param[at], first[at], second[at], peak[at]);
}

OPSMITH_INLINE void follow_edits(float* __restrict master, const float* __restrict param, Type type) {
  alignas(64) float narrowed[kTile];
  alignas(64) float rounded[kTile];
  narrow_tile(master, {narrowed, type});
  widen_tile({narrowed, type}, rounded);
  for (int at = 0; at < kTile; ++at) master[at] = follow_edit(master[at], rounded[at], param[at]);
}

void round_tile(float* values, RandomKey key, int64_t first) {
  key = key.around(first);
  for (int at = 0; at < kTile; ++at) {
    values[at] = round_stochastically(values[at], key.draw(static_cast<uint32_t>(first) + static_cast<uint32_t>(at)));
  }
}

template <Rule Chosen, bool Whole>
void step_tiles(const Settings& settings, const Stretch& stretch) {
  if (stretch.begin >= stretch.end) return;
  const Slot& slot = stretch.slot;
  const float step = slot.step != nullptr ? *slot.step : settings.step;
  const Coefficients with = coefficients_at(settings, step);
  const RandomKey key = rounding_key(settings, stretch.place, step);
  const bool stochastic = settings.stochastic();
  const bool has_master = static_cast<bool>(slot.arrays[kMaster]);
  const bool may_be_edited = has_master && !settings.trust_masters;

  Tile<Whole> params(slot, kParam), grads(slot, kGrad), weights(slot, has_master ? kMaster : kParam);
  Tile<Whole> firsts(slot, kFirst), seconds(slot, kSecond), peaks(slot, kPeak);
  float unused[kTile];
  for (int64_t index = stretch.begin; index < stretch.end; index += kTile) {
    const auto read = [&](Tile<Whole>& tile) {
      tile.look_ahead(index);
      return tile.read(index);
    };
    const auto write = [&](const Tile<Whole>& tile, int role, float* values) {
      if (stochastic && tile.type() == Type::kBfloat16) round_tile(values, key.with(role), index);
      tile.write(index, values);
    };
    float* weight = read(weights);
    float* first = keeps(Chosen, kFirst) ? read(firsts) : unused;
    float* second = keeps(Chosen, kSecond) ? read(seconds) : unused;
    float* peak = keeps(Chosen, kPeak) ? read(peaks) : unused;
    if (has_master) params.look_ahead(index);
    if (may_be_edited) follow_edits(weight, params.read(index), params.type());
    update_tile<Chosen>(with, read(grads), weight, first, second, peak);
    if (has_master) params.write(index, weight);
    write(weights, kParam, weight);
    if (keeps(Chosen, kFirst)) write(firsts, kFirst, first);
    if (keeps(Chosen, kSecond)) write(seconds, kSecond, second);
    if (keeps(Chosen, kPeak)) write(peaks, kPeak, peak);
  }
}

// Where the stretch's whole tiles end.
int64_t end_of_whole(const Stretch& stretch) {
  return stretch.slot.layouts ? stretch.begin : stretch.end / kTile * kTile;
}

template <bool Whole>
OPSMITH_INLINE void add_tiles(const Slot& slot, int64_t begin, int64_t end, double (&sums)[kTile / 2]) {
  Tile<Whole> grads(slot, kGrad);
  for (int64_t index = begin; index < end; index += kTile) {
    grads.look_ahead(index);
    const float* values = grads.read(index);
    for (int at = 0; at < kTile / 2; ++at) {
      const double one = values[at];
      const double other = values[at + kTile / 2];
      sums[at] += one * one + other * other;
    }
  }
}

}  // namespace

void step_stretch(const Settings& settings, const Stretch& stretch) {
  const int64_t middle = end_of_whole(stretch);
  with_rule(settings.rule, [&](auto rule) {
    step_tiles<rule(), true>(settings, {stretch.slot, stretch.place, stretch.begin, middle});
    step_tiles<rule(), false>(settings, {stretch.slot, stretch.place, middle, stretch.end});
  });
}

double sum_of_squares(const Stretch& stretch) {
  double sums[kTile / 2] = {};
  const int64_t middle = end_of_whole(stretch);
  add_tiles<true>(stretch.slot, stretch.begin, middle, sums);
  add_tiles<false>(stretch.slot, middle, stretch.end, sums);
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace opsmith::OPSMITH_ISA
