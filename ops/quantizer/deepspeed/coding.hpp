// The arithmetic of DeepSpeed's integer layouts, for both back ends. docs/deepspeed-integer-layouts.md describes it.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/lanes.hpp"

namespace opsmith::deepspeed {

// A group's least and greatest value. One of them is NaN if any value is. They cross if there are no values.
struct Range {
  float low = INFINITY;
  float high = -INFINITY;

  OPSMITH_INLINE bool is_finite() const { return low >= -FLT_MAX && high <= FLT_MAX; }
  OPSMITH_INLINE float magnitude() const { return high > -low ? high : -low; }
};

// What a group's codes mean.
struct Params {
  float step;
  // Adding -0 changes no value, not even a zero's sign.
  float offset = -0.0F;

  template <class Number>
  OPSMITH_INLINE Number decode(Number code) const {
    return fmaf(code, step, offset);
  }
};

struct Coding {
  int bits;
  bool asymmetric;

  OPSMITH_INLINE int half_levels() const { return 1 << (bits - 1); }
  OPSMITH_INLINE int params_per_group() const { return asymmetric ? 2 : 1; }
  OPSMITH_INLINE int64_t bytes_for(int64_t values) const { return bits == 4 ? values >> 1 : values; }

  OPSMITH_INLINE Params read(const float* params, int64_t group) const {
    return asymmetric ? Params{params[2 * group], params[2 * group + 1]} : Params{params[group]};
  }

  OPSMITH_INLINE void write(float* params, int64_t group, const Params& values) const {
    params[group * params_per_group()] = values.step;
    if (asymmetric) params[2 * group + 1] = values.offset;
  }

  // With 4 bits, the even value is in the high nibble.
  OPSMITH_INLINE int unsigned_code(const uint8_t* codes, int64_t index) const {
    return bits == 8 ? codes[index] : codes[index >> 1] >> (index & 1 ? 0 : 4) & 15;
  }

  OPSMITH_INLINE float code(const uint8_t* codes, int64_t index) const {
    return static_cast<float>((unsigned_code(codes, index) ^ half_levels()) - half_levels());
  }
};

// Encodes one group.
struct Coder {
  // NaN, as is the step, for a group that is not finite. Its codes are zero.
  float scale;
  Params params;

  OPSMITH_INLINE Coder(const Coding& coding, const Range& range) : scale(1), params{1, 0} {
    if (!range.is_finite()) {
      scale = params.step = reinterpret_bits<float>(0x7fc00000U);
      return;
    }
    if (range.low > range.high) return;
    // Halving first cannot overflow. Adding zero settles the sign of a zero, which depends on the order of comparisons.
    if (coding.asymmetric) params.offset = range.high * 0.5F + range.low * 0.5F + 0.0F;
    const float reach = coding.asymmetric ? range.high * 0.5F - range.low * 0.5F : range.magnitude();
    if (reach == 0) return;
    constexpr float kLeastReach = 0x1p-119F;  // keeps the scale finite and the step normal
    scale = static_cast<float>(coding.half_levels()) / (reach > kLeastReach ? reach : kLeastReach);
    params.step = 1 / scale;
  }

  OPSMITH_INLINE bool is_finite() const { return scale > 0; }

  // The code before it is rounded and clamped.
  template <class Number>
  OPSMITH_INLINE Number place_of(Number value) const {
    return (value - params.offset) * scale;
  }

  // For a finite group. Adding 1.5 * 2^23 rounds to an integer, ties to even.
  template <class Number>
  OPSMITH_INLINE Number code_of(Number value, int half_levels) const {
    const auto least = static_cast<float>(-half_levels);
    const auto greatest = static_cast<float>(half_levels - 1);
    return (smaller(larger(place_of(value), least), greatest) + 0x1.8p23F) - 0x1.8p23F;
  }
};

// Adds a decoded value to a sum of float16 values. A float is wide enough that rounding twice does no harm.
template <class Number>
OPSMITH_INLINE Number add_in_float16(Number sum, Number decoded) {
  return to_float16(sum + to_float16(decoded));
}

// LoCo's running mean of what encoding loses.
template <class Number>
OPSMITH_INLINE Number next_error(Number error, float beta, Number value, Number decoded) {
  return beta * error + (1 - beta) * (value - decoded);
}

// DeepSpeed divides in float16, then adds in float16.
template <class Number>
OPSMITH_INLINE Number decode_unsigned(Number code, float scale, float minimum) {
  return to_float16(code / scale) + minimum;
}

// The evenly spaced levels to which a group is rounded in place.
class Levels {
 public:
  OPSMITH_INLINE Levels(const Coding& coding, bool stochastic, const Range& range) {
    const auto count = static_cast<float>(2 * coding.half_levels());
    const float width = (coding.asymmetric ? range.high - range.low : 2 * range.magnitude()) + 1e-5F;
    exist_ = range.is_finite() && width <= FLT_MAX;
    origin_ = coding.asymmetric ? range.low + 0.0F : 0;
    step_ = width / count;
    scale_ = count / width;
    least_ = coding.asymmetric ? 0 : -count / 2;
    // As in DeepSpeed, asymmetric rounding to nearest has one level more than its bits could hold.
    greatest_ = least_ + (coding.asymmetric && !stochastic ? count : count - 1);
  }

  OPSMITH_INLINE bool exist() const { return exist_; }

  template <class Number>
  OPSMITH_INLINE Number nearest(Number value) const {
    return level(rintf((value - origin_) * scale_));
  }

  template <class Number, class Word>
  OPSMITH_INLINE Number drawn(Number value, Word random) const {
    const Number place = (value - origin_) * scale_;
    const Number below = floorf(place);
    const Number chance = to_float(as_signed(random >> 8)) * 0x1p-24F;
    return level(where(chance < place - below, below + 1.0F, below));
  }

 private:
  template <class Number>
  OPSMITH_INLINE Number level(Number code) const {
    return smaller(larger(code, least_), greatest_) * step_ + origin_;
  }

  bool exist_;
  float origin_;
  float step_;
  float scale_;
  float least_;
  float greatest_;
};

}  // namespace opsmith::deepspeed
