// Lets arithmetic be written once, as a template, for one number on any device and for a CPU's vector of them. These
// are the functions for one number; simd_lanes.hpp overloads them, the operators, and those of <cmath> that we use.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/floats.hpp"

namespace opsmith {

OPSMITH_INLINE uint32_t bits_of(float value) { return reinterpret_bits<uint32_t>(value); }
OPSMITH_INLINE float float_of(uint32_t bits) { return reinterpret_bits<float>(bits); }
OPSMITH_INLINE int32_t as_signed(uint32_t bits) { return static_cast<int32_t>(bits); }
OPSMITH_INLINE uint32_t as_unsigned(int32_t number) { return static_cast<uint32_t>(number); }
OPSMITH_INLINE int32_t to_integer(float value) { return static_cast<int32_t>(value); }
OPSMITH_INLINE float to_float(int32_t number) { return static_cast<float>(number); }

OPSMITH_INLINE bool is_equal(float one, float other) { return one == other; }

// What a NaN gives differs between devices.
OPSMITH_INLINE float smaller(float one, float other) {
#ifdef __CUDA_ARCH__
  return fminf(one, other);
#else
  return one < other ? one : other;
#endif
}
OPSMITH_INLINE float larger(float one, float other) {
#ifdef __CUDA_ARCH__
  return fmaxf(one, other);
#else
  return one > other ? one : other;
#endif
}

template <class Number>
OPSMITH_INLINE Number where(bool condition, Number chosen, Number otherwise) {
  return condition ? chosen : otherwise;
}

OPSMITH_INLINE float to_float16(float value) { return widen(round_to<Float16>(value)); }

}  // namespace opsmith
