// The update rules, written once for the CPU and the GPU. The order of operations is torch's, so that infinities and
// NaN spread as they do there. The compiler fuses nothing by itself, so every path through a back end rounds alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "common/lanes.hpp"
#include "common/random.hpp"

namespace opsmith::optimizer {

enum class Rule { kAdam, kAmsgrad, kLion, kAdagrad };

// The tensors of one parameter.
enum Role : int { kParam, kGrad, kFirst, kSecond, kPeak, kMaster, kRoles };

OPSMITH_INLINE constexpr bool keeps(Rule rule, int role) {
  if (role == kFirst) return rule != Rule::kAdagrad;
  if (role == kSecond) return rule != Rule::kLion;
  return role == kPeak && rule == Rule::kAmsgrad;
}

// Calls body(std::integral_constant<Rule, rule>{}).
template <class Body>
void with_rule(Rule rule, Body body) {
  switch (rule) {
    case Rule::kAdam: return body(std::integral_constant<Rule, Rule::kAdam>{});
    case Rule::kAmsgrad: return body(std::integral_constant<Rule, Rule::kAmsgrad>{});
    case Rule::kLion: return body(std::integral_constant<Rule, Rule::kLion>{});
    case Rule::kAdagrad: return body(std::integral_constant<Rule, Rule::kAdagrad>{});
  }
}

// What is derived from a beta is derived in double precision: 1 - 0.999f is wrong in its fifth digit.
struct Beta {
  float value;
  float rest;       // 1 - value
  float logarithm;  // minus infinity if there is no bias to correct

  OPSMITH_INLINE float correction(float step) const { return -expm1f(step * logarithm); }
};

// One call's settings. The pointers are to the device's memory, and may be null.
struct Settings {
  Rule rule;
  float lr;
  Beta beta1;
  Beta beta2;
  float eps;
  float coupled_decay;
  float decoupled_decay;
  float lr_decay;
  float grad_sign;
  double step;       // for parameters that have no count of their own
  bool wide_counts;  // whether those that have one keep it in float64 rather than float32
  const float* lr_factor;
  const float* grad_factor;
  const float* skip;
  bool trust_masters;
  int64_t seed;

  OPSMITH_INLINE bool skipped() const { return skip != nullptr && *skip != 0; }
  OPSMITH_INLINE bool stochastic() const { return seed >= 0; }

  // This step's number, once `count` has been raised. It may be null.
  OPSMITH_INLINE double step_number(const void* count) const {
    if (count == nullptr) return step;
    return wide_counts ? *static_cast<const double*>(count) : *static_cast<const float*>(count);
  }
};

// False for a negative count, for NaN, and for one that its type cannot raise: 2^24 in float32.
template <class Number>
OPSMITH_INLINE bool can_raise(Number count) {
  return count >= 0 && count + 1 > count;
}

// Calls body(Number{}) for the type of the step counts.
template <class Body>
void with_count_type(const Settings& settings, Body body) {
  settings.wide_counts ? body(double{}) : body(float{});
}

// What is the same for every element of one parameter.
struct Coefficients {
  Beta beta1;
  Beta beta2;
  float eps;
  float coupled_decay;
  float grad_factor;
  float kept;  // of the parameter, after decoupled decay
  float step_size;
  float root_scale;  // undoes the second moment's bias
};

OPSMITH_INLINE Coefficients coefficients_at(const Settings& settings, float step) {
  const float lr = settings.lr * (settings.lr_factor != nullptr ? *settings.lr_factor : 1.0F);
  return {settings.beta1,
          settings.beta2,
          settings.eps,
          settings.coupled_decay,
          settings.grad_sign * (settings.grad_factor != nullptr ? *settings.grad_factor : 1.0F),
          1.0F - lr * settings.decoupled_decay,
          lr / (settings.beta1.correction(step) * (1.0F + (step - 1.0F) * settings.lr_decay)),
          1.0F / sqrtf(settings.beta2.correction(step))};
}

// Fused where that is one instruction, rather than a call into the C library.
template <class Factor, class Number>
OPSMITH_INLINE Number fused(Factor a, Number b, std::type_identity_t<Number> c) {
#if defined(__CUDA_ARCH__) || defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512) || defined(OPSMITH_SIMD_NEON)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Most calls need neither of two choices that a vector loop would pay for at every element.
OPSMITH_INLINE bool is_usual(const Coefficients& with) { return with.coupled_decay == 0 && with.beta1.rest < 0.5F; }

// From the nearer end, which makes a beta of 0 exact.
template <bool Usual, class Number>
OPSMITH_INLINE Number blend(Number average, Number sample, const Beta& beta) {
  const bool from_average = Usual || beta.rest < 0.5F;
  return fused(from_average ? beta.rest : -beta.value, sample - average, from_average ? average : sample);
}

// State that the rule does not keep is neither read nor written.
template <Rule Chosen, bool Usual = false, class Number>
OPSMITH_INLINE void update(const Coefficients& with, Number grad, Number& param, Number& first, Number& second,
                           Number& peak) {
  grad = grad * with.grad_factor;
  // Zero times an infinite parameter would be NaN.
  if (!Usual && with.coupled_decay != 0) grad = fused(with.coupled_decay, param, grad);
  Number direction = 0.0F;
  if constexpr (Chosen == Rule::kLion) {
    const Number mixed = with.beta1.value * first + with.beta1.rest * grad;
    const Number zero = 0.0F, one = 1.0F;
    direction = where(zero < mixed, one, zero) - where(mixed < zero, one, zero);
    first = fused(with.beta2.rest, grad, with.beta2.value * first);
  } else if constexpr (Chosen == Rule::kAdagrad) {
    second = fused(grad, grad, second);
    direction = grad / (sqrtf(second) + with.eps);
  } else {
    first = blend<Usual>(first, grad, with.beta1);
    second = fused(with.beta2.rest * grad, grad, with.beta2.value * second);
    if constexpr (Chosen == Rule::kAmsgrad)
      peak = where(is_equal(second, second), where(peak < second, second, peak), second);
    direction = first / fused(with.root_scale, sqrtf(Chosen == Rule::kAmsgrad ? peak : second), with.eps);
  }
  param = fused(-with.step_size, direction, param * with.kept);
}

// The master weight, unless the parameter is no longer that weight rounded.
template <class Number>
OPSMITH_INLINE Number follow_edit(Number master, Number rounded_master, Number param) {
  return where(is_equal(rounded_master, param), master, param);
}

OPSMITH_INLINE RandomKey rounding_key(const Settings& settings, int64_t place, double step) {
  return RandomKey(static_cast<uint64_t>(settings.seed))
      .with(static_cast<uint64_t>(place))
      .with(static_cast<uint64_t>(step));
}

// One of the two bfloat16 values around `value`, each the likelier the nearer it is.
template <class Number, class Word>
OPSMITH_INLINE Number round_stochastically(Number value, Word random) {
  return where(is_equal(value, value), float_of((bits_of(value) + (random >> 16)) & 0xffff0000U), value);
}

}  // namespace opsmith::optimizer
