// Loops over a stretch of values, as floats in the first-level cache. For `simd_sources` only.
#pragma once

#include "common/tiles.hpp"
#include "deepspeed/jobs.hpp"

namespace opsmith::OPSMITH_ISA::stretches {

inline constexpr int kLongest = 4096;
inline constexpr int kTile = 32;

OPSMITH_INLINE int length_of(int64_t first, int64_t end) {
  return end - first < kLongest ? static_cast<int>(end - first) : kLongest;
}

// Calls body(first, count, group) on stretches that cover the values from `begin` up to `end` and cross no group.
template <class Body>
OPSMITH_INLINE void for_each(int64_t begin, int64_t end, int64_t group_length, Body body) {
  for (int64_t group = begin / group_length; begin < end;) {
    const int64_t group_end = (group + 1) * group_length;
    const int count = length_of(begin, group_end < end ? group_end : end);
    body(begin, count, group);
    begin += count;
    if (begin == group_end) ++group;
  }
}

OPSMITH_OUT_OF_LINE inline void read(Floats from, int count, float* to) {
  int at = 0;
  for (; at + kTile <= count; at += kTile) widen_tile<kTile>(from + at, to + at);
  for (; at < count; ++at) to[at] = from.get(at);
}

OPSMITH_OUT_OF_LINE inline void write(const float* from, int count, Floats to) {
  int at = 0;
  for (; at + kTile <= count; at += kTile) narrow_tile<kTile>(from + at, to + at);
  for (; at < count; ++at) to.set(at, from[at]);
}

OPSMITH_OUT_OF_LINE inline void round_to_float16(float* values, int count) {
  alignas(64) Float16 narrow[kLongest];
  write(values, count, {narrow, Type::kFloat16});
  read({narrow, Type::kFloat16}, count, values);
}

// Turns a float's bits into an integer of the same order, with NaNs at the far ends, and back.
OPSMITH_INLINE int32_t reorder(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

OPSMITH_OUT_OF_LINE inline void widen_range(deepspeed::Range& range, const float* values, int count) {
  int32_t low = reorder(reinterpret_bits<int32_t>(range.low));
  int32_t high = reorder(reinterpret_bits<int32_t>(range.high));
  for (int at = 0; at < count; ++at) {
    const int32_t key = reorder(reinterpret_bits<int32_t>(values[at]));
    low = key < low ? key : low;
    high = key > high ? key : high;
  }
  range = {reinterpret_bits<float>(reorder(low)), reinterpret_bits<float>(reorder(high))};
}

// Calls body(at, code) for `count` codes. `sign` is the bit that counts negative: 0 for unsigned codes.
template <class Body>
OPSMITH_INLINE void for_each_code(const uint8_t* __restrict codes, int count, int bits, int sign, Body body) {
  const auto value = [sign](int code) { return static_cast<float>((code ^ sign) - sign); };
  if (bits == 8) {
    for (int at = 0; at < count; ++at) body(at, value(codes[at]));
  } else {
    for (int at = 0; at < count / 2; ++at) {
      const int byte = codes[at];
      body(2 * at, value(byte >> 4));
      body(2 * at + 1, value(byte & 15));
    }
  }
}

}  // namespace opsmith::OPSMITH_ISA::stretches
