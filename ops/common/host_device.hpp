// Marks maths that the CPU and the GPU share.
#pragma once

#include <type_traits>

// Always inlined, so that code built for a wide instruction set never stands in for the portable copy at link time.
#if defined(__CUDACC__)
#define OPSMITH_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define OPSMITH_INLINE __forceinline
#else
#define OPSMITH_INLINE inline __attribute__((always_inline))
#endif

#ifdef _MSC_VER
#define OPSMITH_OUT_OF_LINE __declspec(noinline)
#else
#define OPSMITH_OUT_OF_LINE __attribute__((noinline))
#endif

namespace opsmith {

template <class Integer>
OPSMITH_INLINE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
OPSMITH_INLINE constexpr Integer round_up(Integer value, std::type_identity_t<Integer> unit) {
  return ceil_div(value, unit) * unit;
}

}  // namespace opsmith
