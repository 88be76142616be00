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

OPSMITH_INLINE int32_t finite_magnitude_bits(float value) {
  const int32_t bits = reinterpret_bits<int32_t>(value) & 0x7fffffff;
  return bits < kInfinityBits ? bits : 0;
}

}  // namespace opsmith::quant
