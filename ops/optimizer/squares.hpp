// Sums of squares with float64's range, at float32's cost: most GPUs do float64 at 1/32 or 1/64 of the rate.
#pragma once

#include <cfloat>

#include "common/host_device.hpp"

namespace opsmith::optimizer {

// sum_scaled(factor) is the float32 sum of (factor * x)^2 over at most 64 values. If that overflows, or is so small
// that its terms may have vanished, it is taken again with a power of two that brings any such values into range.
template <class SumScaled>
OPSMITH_INLINE double sum_in_range(SumScaled sum_scaled) {
  const float sum = sum_scaled(1.0F);
  if (sum >= 0x1p-90F && sum <= FLT_MAX) return sum;
  const bool tiny = sum < 1;
  return sum_scaled(tiny ? 0x1p100F : 0x1p-70F) * (tiny ? 0x1p-200 : 0x1p140);
}

}  // namespace opsmith::optimizer
