// What each back end provides. Its arguments have been checked.
#pragma once

#include "common/quant/jobs.hpp"
#include "opsmith/op.hpp"
#include "scheme.hpp"

namespace opsmith::quant {

void run_encoding(const Context& context, const FloatScheme& scheme, const Encoding& job);
void run_decoding(const Context& context, const FloatScheme& scheme, const Decoding& job);

struct Values {
  Floats array;
  Layout layout;
  int64_t count;
};

// The largest finite magnitude over kLargestTwoLevel.
void write_tensor_scale(const Context& context, const Values& values, float* tensor_scale);

template <class Number>
OPSMITH_INLINE auto finite_magnitude_bits(Number value) {
  const auto bits = Extremes::key_of<false>(value);
  return where(bits < kInfinityBits, bits, decltype(bits){0});
}

}  // namespace opsmith::quant
