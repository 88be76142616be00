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

  // The place must be zero so far.
  OPSMITH_INLINE void put(int index, uint32_t code) {
    const int word = index * Bits / 32;
    const int shift = index * Bits % 32;
    words[word] += code << shift;
    if (shift + Bits > 32) words[word + 1] += code >> (32 - shift);
  }

  // Later codes may remain above it.
  OPSMITH_INLINE uint32_t get(int index) const {
    const int word = index * Bits / 32;
    const int shift = index * Bits % 32;
    return shift + Bits > 32 ? words[word] >> shift | words[word + 1] << (32 - shift) : words[word] >> shift;
  }
};

}  // namespace opsmith::quant
