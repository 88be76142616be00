#pragma once

#include "squares.hpp"

namespace opsmith::optimizer {

template <int Count>
__device__ __forceinline__ double sum_of_squares(const float (&values)[Count]) {
  return sum_in_range([&](float factor) {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(factor * value, factor * value, sum);
    return sum;
  });
}

}  // namespace opsmith::optimizer
