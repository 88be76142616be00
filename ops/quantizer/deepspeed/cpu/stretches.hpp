// Loops over a stretch of values, as floats in the first-level cache. For `simd_sources` only.
#pragma once

#include "common/quant/cpu_lanes.hpp"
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
  for_each_lane(0, count, [=](auto at) { at.store(values, to_float16(at.load(values))); });
}

OPSMITH_OUT_OF_LINE inline void widen_range(deepspeed::Range& range, const float* values, int count) {
  using quant::Extremes;
  const Extremes extremes =
      with_values<true>({Extremes::key_of<true>(range.low), Extremes::key_of<true>(range.high)}, values, count);
  range = {extremes.least(), extremes.greatest()};
}

// Calls body(at, code) as for_each_lane does, for `count` codes. `sign` is the bit that counts negative: 0 for unsigned
// codes.
template <class Body>
OPSMITH_INLINE void for_each_code(const uint8_t* __restrict codes, int count, int bits, int sign, Body body) {
  const auto value = [sign](auto code) { return to_float((as_signed(code) ^ sign) - sign); };
  if (bits == 8) return for_each_lane(0, count, [&](auto at) { body(at, value(at.load(codes))); });
  alignas(64) uint32_t unpacked[kLongest];
  unpack_nibbles<Nibbles::kHighFirst>(codes, count / 2, unpacked);
  for_each_lane(0, count / 2 * 2, [&](auto at) { body(at, value(at.load(unpacked) & 15U)); });
}

}  // namespace opsmith::OPSMITH_ISA::stretches
