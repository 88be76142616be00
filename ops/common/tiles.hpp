// Converts a fixed number of elements between floats and a type that is known at run time. For `simd_sources` only.
#pragma once

#include "common/simd.hpp"

namespace opsmith::OPSMITH_ISA {

// Count is a multiple of 32. Without vector instructions of our own, plain loops give the compiler the best chance.
template <int Count, class Element>
OPSMITH_INLINE void widen_tile(const Element* __restrict from, float* __restrict to) {
#ifdef OPSMITH_SIMD_BASELINE
  for (int at = 0; at < Count; ++at) to[at] = widen_at(from + at);
#else
  for (int at = 0; at < Count; at += kLanes) store(to + at, load(from + at));
#endif
}

template <int Count, class Element>
OPSMITH_INLINE void narrow_tile(const float* __restrict from, Element* __restrict to) {
#ifdef OPSMITH_SIMD_BASELINE
  for (int at = 0; at < Count; ++at) to[at] = round_to<Element>(from[at]);
#else
  for (int at = 0; at < Count; at += 2 * kLanes) store_two(to + at, load(from + at), load(from + at + kLanes));
#endif
}

template <int Count>
OPSMITH_INLINE void widen_tile(Floats from, float* to) {
  if (from.type == Type::kBfloat16) return widen_tile<Count>(from.as<Bfloat16>(), to);
  if (from.type == Type::kFloat16) return widen_tile<Count>(from.as<Float16>(), to);
  widen_tile<Count>(from.as<float>(), to);
}

template <int Count>
OPSMITH_INLINE void narrow_tile(const float* from, Floats to) {
  if (to.type == Type::kBfloat16) return narrow_tile<Count>(from, to.as<Bfloat16>());
  if (to.type == Type::kFloat16) return narrow_tile<Count>(from, to.as<Float16>());
  narrow_tile<Count>(from, to.as<float>());
}

}  // namespace opsmith::OPSMITH_ISA
