// A stretch goes a tile at a time: widened to float32 where need be, stepped a vector at a time, and narrowed.
#include "cpu/kernels.hpp"

#include "common/simd_lanes.hpp"
#include "common/simd_math.hpp"
#include "cpu/bfloat16_pairs.hpp"
#include "cpu/tile.hpp"
#include "cpu/wide_squares.hpp"
#include "squares.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using namespace optimizer;

template <Rule Chosen, bool Usual>
OPSMITH_INLINE void update_tile(const Coefficients& with, const float* __restrict grads, float* __restrict params,
                                float* __restrict firsts, float* __restrict seconds, float* __restrict peaks) {
  for_each_lane(0, kTile, [&](auto at) {
    auto param = at.load(params);
    auto first = keeps(Chosen, kFirst) ? at.load(firsts) : param;
    auto second = keeps(Chosen, kSecond) ? at.load(seconds) : param;
    auto peak = keeps(Chosen, kPeak) ? at.load(peaks) : param;
    update<Chosen, Usual>(with, at.load(grads), param, first, second, peak);
    at.store(params, param);
    if (keeps(Chosen, kFirst)) at.store(firsts, first);
    if (keeps(Chosen, kSecond)) at.store(seconds, second);
    if (keeps(Chosen, kPeak)) at.store(peaks, peak);
  });
}

OPSMITH_INLINE double squares_of_tile(const float* values) {
  return sum_in_range([=](float factor) {
    Vector sums = splat(0);
    for (int at = 0; at < kTile; at += kLanes) {
      const Vector scaled = times(load(values + at), splat(factor));
      sums = multiply_add(scaled, scaled, sums);
    }
    return sum(sums);
  });
}

OPSMITH_OUT_OF_LINE void follow_edits(float* __restrict master, const float* __restrict param, Type type) {
  alignas(64) float rounded[kTile];
  with_element(type, [&](auto element) {
    decltype(element) narrowed[kTile];
    narrow_tile<kTile>(master, narrowed);
    widen_tile<kTile>(narrowed, rounded);
  });
  for_each_lane(0, kTile,
                [&](auto at) { at.store(master, follow_edit(at.load(master), at.load(rounded), at.load(param))); });
}

OPSMITH_OUT_OF_LINE void round_tile(float* values, RandomKey of_slot, int role, int64_t first) {
  const RandomKey key = of_slot.with(role).around(first);
  for_each_lane(0, kTile, [&](auto at) {
    at.store(values, round_stochastically(at.load(values), key.draw(static_cast<uint32_t>(first) + at.index())));
  });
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

  Tile params(slot, kParam), grads(slot, kGrad), weights(slot, slot.weights());
  Tile firsts(slot, kFirst), seconds(slot, kSecond), peaks(slot, kPeak);
  const int64_t begin =
      Chosen == Rule::kAdam && can_step_pairs(settings, with, slot) ? step_pairs(with, stretch) : stretch.begin;
  for (int64_t index = begin, end = stretch.end; index < end; index += kTile) {
    float* weight = weights.read(index);
    float* first = keeps(Chosen, kFirst) ? firsts.read(index) : nullptr;
    float* second = keeps(Chosen, kSecond) ? seconds.read(index) : nullptr;
    float* peak = keeps(Chosen, kPeak) ? peaks.read(index) : nullptr;
    if (has_master && may_be_edited) follow_edits(weight, params.read(index), params.type());
    if (has_master && !may_be_edited) params.look_ahead<uint16_t>(index);
    if (Chosen == Rule::kAdam && is_usual(with)) {
      update_tile<Chosen, true>(with, grads.read(index), weight, first, second, peak);
    } else {
      update_tile<Chosen, false>(with, grads.read(index), weight, first, second, peak);
    }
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
  // Enough of them that no addition waits for the one before.
  constexpr int kSums = 8;
  WideSquares sums[kSums];
  Tile grads(stretch.slot, kGrad);
  for (int64_t index = stretch.begin; index < stretch.end; index += kTile) {
    const float* values = grads.read(index);
    for (int quad = 0; quad < kTile / 4; ++quad) sums[quad % kSums].add(values + 4 * quad);
  }
  double total = 0;
  for (const WideSquares& sum : sums) total += sum.total();
  return total;
}

LambSquares lamb_moments(const Lamb lamb, const Stretch& stretch) {
  const Slot& slot = stretch.slot;
  Tile weights(slot, slot.weights()), grads(slot, kGrad), firsts(slot, kFirst), seconds(slot, kSecond);
  LambSquares squares;
  for (int64_t index = stretch.begin; index < stretch.end; index += kTile) {
    const float* weight = weights.read(index);
    const float* grad = grads.read(index);
    float* first = firsts.read(index);
    float* second = seconds.read(index);
    alignas(64) float direction[kTile];
    for_each_lane(0, kTile, [&](auto at) {
      auto mean = at.load(first), variance = at.load(second);
      lamb.update_moments(at.load(grad), mean, variance);
      at.store(first, mean);
      at.store(second, variance);
      at.store(direction, lamb.direction(at.load(weight), mean, variance));
    });
    firsts.write(index, first);
    seconds.write(index, second);
    // A short tile is padded with zeros, whose direction is NaN if eps is 0.
    if (index + kTile > stretch.end) std::fill(direction + (stretch.end - index), direction + kTile, 0.0F);
    squares.param += squares_of_tile(weight);
    squares.direction += squares_of_tile(direction);
  }
  return squares;
}

void lamb_param(const Lamb lamb, const Stretch& stretch, float ratio) {
  const Slot& slot = stretch.slot;
  Tile params(slot, kParam), weights(slot, slot.weights()), firsts(slot, kFirst), seconds(slot, kSecond);
  for (int64_t index = stretch.begin; index < stretch.end; index += kTile) {
    float* weight = weights.read(index);
    const float* first = firsts.read(index);
    const float* second = seconds.read(index);
    for_each_lane(0, kTile, [&](auto at) {
      at.store(weight, lamb.stepped(at.load(weight), at.load(first), at.load(second), ratio));
    });
    weights.write(index, weight);
    if (slot.weights() == kMaster) params.write(index, weight);
  }
}

}  // namespace opsmith::OPSMITH_ISA
