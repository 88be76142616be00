// Integer codes with zero points, as transformer_inference multiplies by them: a weight is (code - zero point) * scale.
// Both are in two's complement, and the zero point lies in the low bits of its group's float32 scale.
//
// A group's range is the best of a few candidates, by its squared error: clipping an outlier makes every other step
// finer. `Number` is a float, or a CPU's vector with a group in each lane, so every device writes the same bytes.
#pragma once

#include "common/quant/jobs.hpp"
#include "common/quant/scaling.hpp"

namespace opsmith::quant {

inline constexpr int kMaxZeroPointGroup = 128;

// Here codes and zero points are counted from the lowest code, 0, to the highest, `top`.
template <class Number>
struct Range {
  Number scale;
  Number zero;

  // A scale with no inverse decodes everything as zero.
  OPSMITH_INLINE Number inverse() const { return where(fabsf(scale) < 0x1p-120F, Number(0.0F), Number(1.0F) / scale); }

  // Of a value in steps of the scale. In a float of this size the last place is 1, so the sum rounds.
  OPSMITH_INLINE Number nearest(Number steps, float top) const {
    return smaller(larger(steps + 0x1.8p23F - 0x1.8p23F, Number(0.0F) - zero), Number(top) - zero);
  }
};

// A matrix, and the codes and scales that it becomes.
struct ZeroPointEncoding {
  Encoding source;
  int bits;
  uint32_t* words;  // [rows, groups]

  OPSMITH_INLINE uint32_t mask() const { return (1U << bits) - 1; }
  OPSMITH_INLINE uint32_t sign() const { return 1U << (bits - 1); }
  OPSMITH_INLINE float top() const { return static_cast<float>(mask()); }

  template <class Word>
  OPSMITH_INLINE auto range_in(Word word) const {
    return Range<decltype(float_of(word))>{float_of(word & ~mask()), to_float(as_signed((word & mask()) ^ sign()))};
  }

  template <class Number>
  OPSMITH_INLINE auto code_of(Number counted) const {
    return (bits_of(counted + 0x1.8p23F) & mask()) ^ sign();
  }

  OPSMITH_INLINE float weight(int64_t row, int64_t column) const {
    return source.x.get(source.layout.offset(row * source.grid.columns + column));
  }

  // Replaces a code by the one nearest to `target`, and returns what that decodes as.
  OPSMITH_INLINE float round(int64_t row, int64_t column, float target) const {
    const Grid& grid = source.grid;
    const uint32_t group = static_cast<uint32_t>(column) / static_cast<uint32_t>(grid.group_size);
    const Range<float> range = range_in(words[row * grid.groups + group]);
    const float steps = range.nearest(target * range.inverse(), top());
    uint8_t& byte = grid.codes[row * grid.pitch + column * bits / 8];
    const auto shift = static_cast<int>(column * bits % 8);
    byte = static_cast<uint8_t>((byte & ~(mask() << shift)) | code_of(steps + range.zero) << shift);
    return steps * range.scale;
  }
};

// Chooses each group's range, and rounds its values to the nearest codes.
struct RangeSearch : ZeroPointEncoding {
  const float* importance = nullptr;  // optional: what a squared error counts for in each column
  // A range in `words` stays if it halves the error, as it does for values that it has decoded and few others.
  bool tries_present_ranges = false;

  // Columns [begin, begin + count) of a row or rows: value(i) reads one, and put(i, code) takes its code. Returns the
  // group's word.
  template <class Word, class Value, class Put>
  OPSMITH_INLINE Word encode_group(Word present, int64_t begin, int count, Value value, Put put) const {
    using Number = decltype(value(0));
    Number least = 0.0F;
    Number greatest = 0.0F;
    Number fault = 0.0F;  // NaN if any value is not finite
    for (int index = 0; index < count; ++index) {
      least = smaller(least, value(index));
      greatest = larger(greatest, value(index));
      fault = fault + value(index) * 0.0F;
    }
    const Number full_step = smaller(greatest / top() - least / top(), Number(0x1.cp127F / top()));
    const Number per_full_step = Range<Number>{full_step, 0.0F}.inverse();

    Range<Number> best{to_bfloat16(full_step), 0.0F};
    Number least_error = infinity();
    const auto consider = [&](const Range<Number>& range, Number squares) {
      const Number ratio = range.scale * per_full_step;
      const Number error = where(is_equal(range.inverse(), Number(0.0F)), Number(infinity()), squares * ratio * ratio);
      const auto is_better = error < least_error;
      best = {where(is_better, range.scale, best.scale), where(is_better, range.zero, best.zero)};
      least_error = where(is_better, error, least_error);
    };
    for (int candidate = tries_present_ranges ? -1 : 0; candidate < kScales; ++candidate) {
      // The two zero points that come nearest to centring the values.
      Range<Number> low{to_bfloat16(full_step * (kWidest - kNarrowing * static_cast<float>(candidate))), 0.0F};
      const Number centred = Number(top() / 2) - (least * 0.5F + greatest * 0.5F) * low.inverse();
      low.zero = smaller(larger(floorf(centred), Number(0.0F)), Number(top() - 1));
      Range<Number> high{low.scale, low.zero + 1.0F};
      if (candidate < 0) low = high = range_in(present);
      const float handicap = candidate < 0 ? 4.0F : 1.0F;

      const Number inverse = low.inverse();
      Number low_squares = 0.0F;
      Number high_squares = 0.0F;
      for (int index = 0; index < count; ++index) {
        const float weight = importance == nullptr ? 1.0F : importance[begin + index];
        const Number steps = value(index) * inverse;
        const Number low_error = steps - low.nearest(steps, top());
        const Number high_error = steps - high.nearest(steps, top());
        low_squares = low_squares + low_error * low_error * weight;
        high_squares = high_squares + high_error * high_error * weight;
      }
      consider(low, low_squares * handicap);
      consider(high, high_squares * handicap);
    }

    const auto is_finite = is_equal(fault, Number(0.0F));
    const Number inverse = best.inverse();
    for (int index = 0; index < count; ++index)
      put(index, where(is_finite, code_of(best.nearest(value(index) * inverse, top()) + best.zero), Word(0U)));
    return where(is_finite, bits_of(best.scale) | code_of(best.zero), Word(bits_of(not_a_number())));
  }

  // Writes a group's codes, which lie `stride` apart.
  OPSMITH_INLINE void pack(int64_t row, int64_t begin, int count, const uint32_t* codes, int stride) const {
    uint8_t* to = source.grid.codes + row * source.grid.pitch + begin * bits / 8;
    for (int index = 0; index < count; index += 8 / bits) {
      const uint32_t next = bits == 4 && index + 1 < count ? codes[(index + 1) * stride] : 0U;
      *to++ = static_cast<uint8_t>(codes[index * stride] | next << 4);
    }
  }

 private:
  // The candidates, as shares of the scale that just spans the group. That one is among them.
  static constexpr int kScales = 10;
  static constexpr float kNarrowing = 1.0F / 32;
  static constexpr float kWidest = 1 + 2 * kNarrowing;

  // Such a scale is the same in a checkpoint of any float type.
  template <class Number>
  OPSMITH_INLINE static Number to_bfloat16(Number scale) {
    return float_of((bits_of(scale) + 0x8000U) & 0xffff0000U);
  }
};

}  // namespace opsmith::quant
