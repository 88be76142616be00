// Adam on arrays that are all bfloat16, which is bound by arithmetic where the rest is bound by memory. A 32-bit word
// holds two elements that widen and narrow in place, so nothing is shuffled and nothing goes through a tile.
#pragma once

#include "common/simd_lanes.hpp"
#include "cpu/kernels.hpp"

namespace opsmith::OPSMITH_ISA {

template <class Number>
struct Pair {
  Number low;
  Number high;

  // A NaN needs no care: it came from a bfloat16 or from the processor, so its low half is zero.
  OPSMITH_INLINE auto narrowed() const {
    const auto low_bits = bits_of(low);
    const auto high_bits = bits_of(high);
    return (low_bits + 0x7fffU + (low_bits >> 16 & 1U)) >> 16 |
           ((high_bits + 0x7fffU + (high_bits >> 16 & 1U)) & 0xffff0000U);
  }
};

template <class Word>
OPSMITH_INLINE auto widen_pair(Word word) {
  return Pair<decltype(float_of(word))>{float_of(word << 16), float_of(word & 0xffff0000U)};
}

OPSMITH_INLINE bool can_step_pairs(const optimizer::Settings& settings, const optimizer::Coefficients& with,
                                   const optimizer::Slot& slot) {
  using namespace optimizer;
  for (const int role : {kParam, kGrad, kFirst, kSecond}) {
    if (slot.arrays[role].type != Type::kBfloat16) return false;
  }
  const bool factors_are_numbers = !std::isnan(with.grad_factor) && !std::isnan(with.step_size);
  return is_usual(with) && factors_are_numbers && !settings.stochastic() && !slot.arrays[kMaster] && !slot.layouts;
}

OPSMITH_INLINE void step_tile_of_pairs(const optimizer::Coefficients& with, const char* __restrict grads,
                                       char* __restrict params, char* __restrict firsts, char* __restrict seconds) {
  constexpr int kBytes = optimizer::kTile * sizeof(Bfloat16);
  constexpr int kAhead = 2048;
  for (int at = kAhead; at < kAhead + kBytes; at += 64) {
    for (const char* array : std::initializer_list<const char*>{grads, params, firsts, seconds})
      prefetch<1>(array + at);
  }
  for_each_lane(0, optimizer::kTile / 2, [&](auto at) {
    const auto grad = widen_pair(at.load_words(grads));
    auto param = widen_pair(at.load_words(params));
    auto first = widen_pair(at.load_words(firsts));
    auto second = widen_pair(at.load_words(seconds));
    auto no_peak = second.low;
    optimizer::update<optimizer::Rule::kAdam, true>(with, grad.low, param.low, first.low, second.low, no_peak);
    optimizer::update<optimizer::Rule::kAdam, true>(with, grad.high, param.high, first.high, second.high, no_peak);
    at.store_words(params, param.narrowed());
    at.store_words(firsts, first.narrowed());
    at.store_words(seconds, second.narrowed());
  });
}

// Steps the stretch's whole tiles, and returns where they end.
OPSMITH_OUT_OF_LINE inline int64_t step_pairs(const optimizer::Coefficients with, const optimizer::Stretch& stretch) {
  using namespace optimizer;
  const auto bytes_of = [&](int role) { return stretch.slot.arrays[role].as<char>(); };
  char* const arrays[] = {bytes_of(kGrad), bytes_of(kParam), bytes_of(kFirst), bytes_of(kSecond)};
  const int64_t end = stretch.end / kTile * kTile;
  for (int64_t at = 2 * stretch.begin; at < 2 * end; at += 2 * kTile) {
    step_tile_of_pairs(with, arrays[0] + at, arrays[1] + at, arrays[2] + at, arrays[3] + at);
  }
  return end;
}

}  // namespace opsmith::OPSMITH_ISA
