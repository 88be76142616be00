// The loops over a tile have a fixed length and no dependence between elements, so the compiler vectorises them.
#include "cpu/kernels.hpp"

#include "cpu/bfloat16_pairs.hpp"
#include "cpu/tile.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using namespace optimizer;

template <Rule Chosen>
OPSMITH_INLINE void update_tile(const Coefficients& with, const float* __restrict grad, float* __restrict param,
                                float* __restrict first, float* __restrict second, float* __restrict peak) {
  if (Chosen == Rule::kAdam && is_usual(with)) {
    for (int at = 0; at < kTile; ++at) update<Chosen, true>(with, grad[at], param[at], first[at], second[at], peak[at]);
  } else {
    for (int at = 0; at < kTile; ++at) update<Chosen>(with, grad[at], param[at], first[at], second[at], peak[at]);
  }
}

OPSMITH_OUT_OF_LINE void follow_edits(float* __restrict master, const float* __restrict param, Type type) {
  alignas(64) float rounded[kTile];
  with_element(type, [&](auto element) {
    decltype(element) narrowed[kTile];
    narrow_tile<kTile>(master, narrowed);
    widen_tile<kTile>(narrowed, rounded);
  });
  for (int at = 0; at < kTile; ++at) master[at] = follow_edit(master[at], rounded[at], param[at]);
}

OPSMITH_OUT_OF_LINE void round_tile(float* values, RandomKey of_slot, int role, int64_t first) {
  const RandomKey key = of_slot.with(role).around(first);
  for (int at = 0; at < kTile; ++at) {
    values[at] = round_stochastically(values[at], key.draw(static_cast<uint32_t>(first) + static_cast<uint32_t>(at)));
  }
}

struct Writer {
  bool stochastic;
  RandomKey key;

  OPSMITH_INLINE void operator()(const Tile& tile, int role, int64_t first, float* values) const {
    if (stochastic && tile.type() == Type::kBfloat16) round_tile(values, key, role, first);
    tile.write(first, values);
  }
};

template <Rule Chosen>
void step_tiles(const Settings& settings, const Stretch& stretch) {
  const Slot& slot = stretch.slot;
  const double step = settings.step_number(slot.step);
  const Coefficients with = coefficients_at(settings, static_cast<float>(step));
  const Writer write{settings.stochastic(), rounding_key(settings, stretch.place, step)};
  const bool has_master = static_cast<bool>(slot.arrays[kMaster]);
  const bool may_be_edited = !settings.trust_masters;

  Tile params(slot, kParam), grads(slot, kGrad), weights(slot, has_master ? kMaster : kParam);
  Tile firsts(slot, kFirst), seconds(slot, kSecond), peaks(slot, kPeak);
  float unused[kTile];
  const int64_t begin =
      Chosen == Rule::kAdam && can_step_pairs(settings, with, slot) ? step_pairs(with, stretch) : stretch.begin;
  for (int64_t index = begin, end = stretch.end; index < end; index += kTile) {
    float* weight = weights.read(index);
    float* first = keeps(Chosen, kFirst) ? firsts.read(index) : unused;
    float* second = keeps(Chosen, kSecond) ? seconds.read(index) : unused;
    float* peak = keeps(Chosen, kPeak) ? peaks.read(index) : unused;
    if (has_master && may_be_edited) follow_edits(weight, params.read(index), params.type());
    if (has_master && !may_be_edited) params.look_ahead<uint16_t>(index);
    update_tile<Chosen>(with, grads.read(index), weight, first, second, peak);
    if (has_master) params.write(index, weight);
    write(weights, kParam, index, weight);
    if (keeps(Chosen, kFirst)) write(firsts, kFirst, index, first);
    if (keeps(Chosen, kSecond)) write(seconds, kSecond, index, second);
    if (keeps(Chosen, kPeak)) write(peaks, kPeak, index, peak);
  }
}

}  // namespace

void step_stretch(const Settings& settings, const Stretch& stretch) {
  with_rule(settings.rule, [&](auto rule) { step_tiles<decltype(rule)::value>(settings, stretch); });
}

double sum_of_squares(const Stretch& stretch) {
  constexpr int kSums = kTile / 4;
  double sums[kSums] = {};
  Tile grads(stretch.slot, kGrad);
  for (int64_t index = stretch.begin; index < stretch.end; index += kTile) {
    const float* values = grads.read(index);
    for (int at = 0; at < kSums; ++at) {
      const auto square = [&](int quarter) {
        return double{values[at + quarter * kSums]} * values[at + quarter * kSums];
      };
      sums[at] += (square(0) + square(1)) + (square(2) + square(3));
    }
  }
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace opsmith::OPSMITH_ISA
