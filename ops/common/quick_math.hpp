// Arithmetic for which a GPU has a single instruction, good to a few units in the last place.
#pragma once

#include <cmath>

#include "common/host_device.hpp"

namespace opsmith::quick {

#ifdef __CUDA_ARCH__
OPSMITH_INLINE float exp(float x) { return __expf(x); }
OPSMITH_INLINE float divide(float a, float b) { return __fdividef(a, b); }
OPSMITH_INLINE float inverse_root(float x) { return rsqrtf(x); }
#else
OPSMITH_INLINE float exp(float x) { return expf(x); }
OPSMITH_INLINE float divide(float a, float b) { return a / b; }
OPSMITH_INLINE float inverse_root(float x) { return 1.0F / sqrtf(x); }
#endif

}  // namespace opsmith::quick
