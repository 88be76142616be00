// Conversions and norms of rows of floats. For kernels.cpp only.
#pragma once

#include "common/simd.hpp"
#include "jobs.hpp"

// A tile stays in registers only if its loops are unrolled.
#ifdef __GNUC__
#define OPSMITH_UNROLL_TILE _Pragma("GCC unroll 16")
#else
#define OPSMITH_UNROLL_TILE
#endif

// For other inner loops. The baseline gains nothing from it, and would take far longer to compile.
#if defined(__GNUC__) && !defined(OPSMITH_SIMD_BASELINE)
#define OPSMITH_UNROLL _Pragma("GCC unroll 8")
#else
#define OPSMITH_UNROLL
#endif

namespace opsmith::OPSMITH_ISA {

inline constexpr int64_t kCacheLine = 64;

OPSMITH_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
OPSMITH_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

template <class Element>
OPSMITH_INLINE void prefetch_all(const Element* from, int64_t count) {
  for (int64_t index = 0; index < count; index += kCacheLine / static_cast<int64_t>(sizeof(Element)))
    prefetch(from + index);
}

// `from`, if as many bytes as `spare` has lie before `end`. Otherwise a copy of what does, followed by zeros.
template <size_t Bytes>
OPSMITH_INLINE const uint8_t* readable(const uint8_t* from, const uint8_t* end, uint8_t (&spare)[Bytes]) {
  if (end - from >= static_cast<int64_t>(Bytes)) [[likely]]
    return from;
  memset(spare, 0, Bytes);
  memcpy(spare, from, static_cast<size_t>(end - from));
  return spare;
}

template <class From, class To>
OPSMITH_OUT_OF_LINE void convert_typed(const From* from, To* to, int64_t count) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) store(to + index, load(from + index));
  for (; index < count; ++index) to[index] = round_to<To>(widen_at(from + index));
}

inline void convert(Floats from, Floats to, int64_t count) {
  with_element(from.type, [&](auto source) {
    with_element(to.type,
                 [&](auto target) { convert_typed(from.as<decltype(source)>(), to.as<decltype(target)>(), count); });
  });
}

// Works through mixed storage types as float32, a piece at a time.
inline constexpr int64_t kPiece = 256;

inline void normalize(const inference::Normalization& job, int64_t token) {
  const int64_t width = job.norm.width;
  float* row = job.row_for(token);
  float first[kPiece];
  float second[kPiece];
  for (int64_t start = 0; job.delta && start < width; start += kPiece) {
    const int64_t count = smaller(kPiece, width - start);
    convert(job.delta + (token * width + start), {first}, count);
    for (int64_t index = 0; index < count; ++index) row[start + index] += first[index];
  }

  const int64_t whole = width / kLanes * kLanes;
  Vector sums = splat(0);
  for (int64_t index = 0; index < whole; index += kLanes) sums = multiply_add(load(row + index), splat(1), sums);
  float total = sum(sums);
  for (int64_t index = whole; index < width; ++index) total += row[index];
  const float mean = job.norm.centres() ? job.norm.mean_of(total) : 0.0F;

  sums = splat(0);
  for (int64_t index = 0; index < whole; index += kLanes) {
    const Vector centred = multiply_add(load(row + index), splat(1), splat(-mean));
    sums = multiply_add(centred, centred, sums);
  }
  total = sum(sums);
  for (int64_t index = whole; index < width; ++index) total += (row[index] - mean) * (row[index] - mean);
  const float scale = job.norm.scale(total);

  for (int64_t start = 0; start < width; start += kPiece) {
    const int64_t count = smaller(kPiece, width - start);
    convert(job.norm.weight + start, {first}, count);
    if (job.norm.centres()) {
      convert(job.norm.bias + start, {second}, count);
    } else {
      memset(second, 0, sizeof second);
    }
    for (int64_t index = 0; index < count; ++index)
      second[index] += (row[start + index] - mean) * scale * (job.norm.offset + first[index]);
    convert({second}, job.out + (token * width + start), count);
  }
}

}  // namespace opsmith::OPSMITH_ISA
