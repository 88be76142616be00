// What every matrix product does with its sums: bias, activation, gate and residual. For kernels.cpp only.
#pragma once

#include "common/simd_math.hpp"
#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::Activation;
using inference::Linear;
using inference::Product;

// x Phi(x) = max(x, 0) - |x| erfc(|x| / sqrt 2) / 2. erfc is Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
OPSMITH_INLINE Vector gelu(Vector x) {
  const Vector size = minimum(splat(20), maximum(times(x, splat(-1)), x));
  const Vector t = divide(splat(1), multiply_add(size, splat(0.3275911F * 0.7071067812F), splat(1)));
  constexpr float kCoefficients[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  Vector series = splat(1.061405429F);
  for (const float coefficient : kCoefficients) series = multiply_add(series, t, splat(coefficient));
  const Vector minus_half = times(size, splat(-0.5F));
  return multiply_add(times(times(series, t), exponential(times(size, minus_half))), minus_half, maximum(splat(0), x));
}

inline void activate(Activation activation, float* sums, int64_t count) {
  const auto for_each_vector = [&](auto function) {
    for (int64_t index = 0; index < count; index += kLanes) store(sums + index, function(load(sums + index)));
  };
  if (activation == Activation::kIdentity) return;
  if (activation == Activation::kRelu) return for_each_vector([](Vector x) { return maximum(splat(0), x); });
  if (activation == Activation::kGelu) return for_each_vector([](Vector x) { return gelu(x); });
  for_each_vector([gate = logistic_of(activation)](Vector x) {
    const Vector slope = multiply_add(times(x, splat(-gate.cubic)), x, splat(-gate.linear));
    return divide(x, add(splat(1), exponential(times(x, slope))));
  });
}

// Makes a token's outputs [row, row + count) from their sums: at most kPiece of them, padded to whole vectors.
inline void epilogue(const Product& job, int64_t token, int64_t row, int64_t count, float* __restrict sums) {
  if (job.linear.bias) {
    float biases[kPiece];
    convert(job.linear.bias + row, {biases}, count);
    for (int64_t index = 0; index < count; ++index) sums[index] += biases[index];
  }
  activate(job.activation, sums, count);
  const int64_t place = token * job.out_stride + row;
  for (int64_t index = 0; job.factor != nullptr && index < count; ++index) sums[index] *= job.factor[place + index];
  for (int64_t index = 0; job.scale != 1 && index < count; ++index) sums[index] *= job.scale;
  for (int64_t index = 0; job.residual != nullptr && index < count; ++index) sums[index] += job.residual[place + index];
  convert({sums}, job.out + place, count);
}

}  // namespace opsmith::OPSMITH_ISA
