// Adam on arrays that are all bfloat16, which is bound by arithmetic where the rest is bound by memory. A 32-bit word
// holds two elements that widen and narrow in place, so nothing is shuffled and nothing goes through a tile.
#pragma once

#include <cstring>

#include "common/simd.hpp"
#include "cpu/kernels.hpp"

namespace opsmith::OPSMITH_ISA {

struct Pair {
  float low;
  float high;

  OPSMITH_INLINE static Pair load(const char* from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return {reinterpret_bits<float>(word << 16), reinterpret_bits<float>(word & 0xffff0000U)};
  }

  // A NaN needs no care: it came from a bfloat16 or from the processor, so its low half is zero.
  OPSMITH_INLINE void store(char* to) const {
    const auto low_bits = reinterpret_bits<uint32_t>(low);
    const auto high_bits = reinterpret_bits<uint32_t>(high);
    const uint32_t word = (low_bits + 0x7fffU + (low_bits >> 16 & 1U)) >> 16 |
                          ((high_bits + 0x7fffU + (high_bits >> 16 & 1U)) & 0xffff0000U);
    memcpy(to, &word, sizeof word);
  }
};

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
  for (int at = 0; at < kBytes; at += sizeof(uint32_t)) {
    const Pair grad = Pair::load(grads + at);
    Pair param = Pair::load(params + at);
    Pair first = Pair::load(firsts + at);
    Pair second = Pair::load(seconds + at);
    float no_peak = 0;
    optimizer::update<optimizer::Rule::kAdam, true>(with, grad.low, param.low, first.low, second.low, no_peak);
    optimizer::update<optimizer::Rule::kAdam, true>(with, grad.high, param.high, first.high, second.high, no_peak);
    param.store(params + at);
    first.store(firsts + at);
    second.store(seconds + at);
  }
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
