// What hashing_op.cpp and its tests agree on.
#pragma once

#include <cstdint>

namespace opsmith::engine {

inline constexpr int32_t kVocabulary = 40;
// The model never picks these. The one spoils the values of its whole chunk, as in flash attention, and scores that see
// those are invalid. A step with the other fails.
inline constexpr int32_t kNanToken = kVocabulary;
inline constexpr int32_t kFailingToken = kVocabulary + 1;

// SplitMix64's finalizer.
constexpr uint64_t mix(uint64_t state, uint64_t value) {
  state += 0x9e3779b97f4a7c15 * (value + 1);
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

}  // namespace opsmith::engine
