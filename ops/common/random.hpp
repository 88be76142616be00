// Counter-based random bits: a pure function of a key and an index, so any thread on any device draws the same ones.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/host_device.hpp"

namespace opsmith {

class RandomKey {
 public:
  OPSMITH_INLINE explicit RandomKey(uint64_t seed) : state_(scramble(seed)) {}

  // An unrelated key for each value.
  OPSMITH_INLINE RandomKey with(uint64_t value) const { return RandomKey(state_ + value); }

  // The key for the 2^32 indices around this one; `draw` then takes an index's low half.
  OPSMITH_INLINE RandomKey around(int64_t index) const { return with(static_cast<uint64_t>(index) >> 32); }

  // 32-bit arithmetic alone, so that it vectorises. Half of the key enters midway, or the streams of two keys would be
  // one stream at two offsets.
  template <class Word>
  OPSMITH_INLINE Word draw(Word index) const {
    static_assert(!std::is_arithmetic_v<Word> || std::is_same_v<Word, uint32_t>);
    Word bits = index + static_cast<uint32_t>(state_);
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15 ^ static_cast<uint32_t>(state_ >> 32)) * 0x846ca68bU;
    bits = (bits ^ bits >> 16) * 0x9e3779b1U;
    return bits ^ bits >> 15;
  }

 private:
  // SplitMix64's output function.
  OPSMITH_INLINE static uint64_t scramble(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
  }

  uint64_t state_;
};

}  // namespace opsmith
