// LAMB with DeepSpeed's arithmetic, for the CPU and the GPU. It takes two passes over a tensor:
//
//   1. m = b1*m + (1-b1)*g;  v = b2*v + (1-b2)*g*g;  u = m / (sqrt(v) + eps) + decay*p;  sum p*p and u*u
//   2. p -= step_size * clamp(|p| / |u|) * u, with u computed again, which moves fewer bytes than storing it
//
// Bias correction is part of step_size. So, unlike the paper's, it is outside the trust ratio and scales the decay too.
#pragma once

#include "rules.hpp"

namespace opsmith::optimizer {

struct Lamb {
  Beta beta1;
  Beta beta2;
  float eps_inside;  // the root; one of the two is 0
  float eps_outside;
  float decay;
  float grad_factor;
  float step_size;
  float min_ratio;
  float max_ratio;

  template <class Number>
  OPSMITH_INLINE void update_moments(Number grad, Number& first, Number& second) const {
    grad = grad * grad_factor;
    first = fused(beta1.rest, grad, beta1.value * first);
    second = fused(beta2.rest * grad, grad, beta2.value * second);
  }

  template <class Number>
  OPSMITH_INLINE Number direction(Number param, Number first, Number second) const {
    return fused(decay, param, first / (sqrtf(second + eps_inside) + eps_outside));
  }

  template <class Number>
  OPSMITH_INLINE Number stepped(Number param, Number first, Number second, float ratio) const {
    return fused(-step_size * ratio, direction(param, first, second), param);
  }

  // NaN if either sum is.
  OPSMITH_INLINE float trust_ratio(double param_squares, double direction_squares) const {
    if (param_squares == 0 || direction_squares == 0) return 1;
    const auto ratio = static_cast<float>(sqrt(param_squares / direction_squares));
    return ratio < min_ratio ? min_ratio : ratio > max_ratio ? max_ratio : ratio;
  }
};

}  // namespace opsmith::optimizer
