// MinGW's own fmaf rounds twice, so without an FMA instruction its builds would differ from every other in the last
// bit. The linker takes this one in its place.
#pragma once

#if defined(__MINGW32__) && !defined(__FMA__)

#include <bit>
#include <cmath>
#include <cstdint>

// The product is exact as a double. The sum is rounded to odd, after which rounding to float is as if done once.
// Knuth's two-sum gives the sum's error.
extern "C" [[gnu::used]] inline float fmaf(float a, float b, float c) {
  const double product = double{a} * b;
  const double sum = product + c;
  const double part = sum - product;
  const double error = (product - (sum - part)) + (c - part);
  auto bits = std::bit_cast<uint64_t>(sum);
  if (std::isfinite(sum) && error != 0 && bits % 2 == 0) bits = (error > 0) == (sum > 0) ? bits + 1 : bits - 1;
  return static_cast<float>(std::bit_cast<double>(bits));
}

#endif
