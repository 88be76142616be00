#pragma once

#include <cstdint>

#include "common/host_device.hpp"

namespace opsmith::quant {

inline constexpr int kOctet = 8;

// Eight codes, which fill exactly Bits bytes. With constant indices it stays in registers.
template <int Bits>
struct Octet {
  static constexpr int kWords = (Bits + 3) / 4;

  uint32_t words[kWords] = {};

  // Puts `count` codes from `index` on. Their place must be zero so far.
  OPSMITH_INLINE void put(int index, uint32_t codes, int count = 1) {
    const int word = index * Bits / 32;
    const int shift = index * Bits % 32;
    words[word] |= codes << shift;
    if (shift + count * Bits > 32) words[word + 1] |= codes >> (32 - shift);
  }

  // In the top bits, with earlier codes below it.
  OPSMITH_INLINE uint32_t get_on_top(int index) const {
    const int word = index * Bits / 32;
    const int end = index * Bits % 32 + Bits;
    return end > 32 ? words[word] >> (end - 32) | words[word + 1] << (64 - end) : words[word] << (32 - end);
  }

  // Later codes may remain above it.
  OPSMITH_INLINE uint32_t get(int index) const {
    const int word = index * Bits / 32;
    const int shift = index * Bits % 32;
    return shift + Bits > 32 ? words[word] >> shift | words[word + 1] << (32 - shift) : words[word] >> shift;
  }
};

}  // namespace opsmith::quant
