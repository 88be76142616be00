// Vectors that behave as numbers, so that the templates which the GPU shares (see lanes.hpp) run on them, lane for lane
// with the same result. Their speed then does not rest on the compiler's vectoriser. For `simd_sources` only.
//
//   for_each_lane(0, count, [&](auto at) { at.store(y, sqrtf(at.load(x)) + 1.0F); });
//
// The baseline has no vector type: there the loop is a plain one.
#pragma once

#include <type_traits>

#include "common/lanes.hpp"
#include "common/simd_native.hpp"

namespace opsmith::OPSMITH_ISA {

#ifdef OPSMITH_HAS_LANES

struct MaskLanes {
  native::Flags flags;
};

// Of int32_t or uint32_t. Only the signed ones compare.
template <class Integer>
struct IntegerLanes {
  using Self = IntegerLanes;

  native::Words words;

  OPSMITH_INLINE explicit IntegerLanes(native::Words from) : words(from) {}
  OPSMITH_INLINE IntegerLanes(Integer all)  // NOLINT(google-explicit-constructor): numbers mix with vectors
      : words(native::splat_word(static_cast<int32_t>(all))) {}

  friend OPSMITH_INLINE Self operator+(Self a, Self b) { return Self(native::add(a.words, b.words)); }
  friend OPSMITH_INLINE Self operator-(Self a, Self b) { return Self(native::subtract(a.words, b.words)); }
  friend OPSMITH_INLINE Self operator*(Self a, Self b) { return Self(native::multiply(a.words, b.words)); }
  friend OPSMITH_INLINE Self operator&(Self a, Self b) { return Self(native::bit_and(a.words, b.words)); }
  friend OPSMITH_INLINE Self operator|(Self a, Self b) { return Self(native::bit_or(a.words, b.words)); }
  friend OPSMITH_INLINE Self operator^(Self a, Self b) { return Self(native::bit_xor(a.words, b.words)); }
  friend OPSMITH_INLINE Self operator<<(Self a, int bits) { return Self(native::shift_left(a.words, bits)); }
  friend OPSMITH_INLINE Self operator>>(Self a, int bits) {
    return Self(std::is_signed_v<Integer> ? native::shift_right_signed(a.words, bits)
                                          : native::shift_right(a.words, bits));
  }
  friend OPSMITH_INLINE Self where(MaskLanes mask, Self chosen, Self otherwise) {
    return Self(native::as_words(
        native::blend(mask.flags, native::as_floats(chosen.words), native::as_floats(otherwise.words))));
  }
};

using IntLanes = IntegerLanes<int32_t>;
using UintLanes = IntegerLanes<uint32_t>;

OPSMITH_INLINE MaskLanes operator<(IntLanes a, IntLanes b) { return {native::less(a.words, b.words)}; }

// Its functions are friends, which only an argument of this type finds. So they hide nothing of the same name.
struct FloatLanes {
  using Self = FloatLanes;

  Vector values;

  OPSMITH_INLINE explicit FloatLanes(Vector from) : values(from) {}
  OPSMITH_INLINE FloatLanes(float all)  // NOLINT(google-explicit-constructor): numbers mix with vectors
      : values(splat(all)) {}

  friend OPSMITH_INLINE Self operator+(Self a, Self b) { return Self(native::add(a.values, b.values)); }
  friend OPSMITH_INLINE Self operator-(Self a, Self b) { return Self(native::subtract(a.values, b.values)); }
  friend OPSMITH_INLINE Self operator*(Self a, Self b) { return Self(native::multiply(a.values, b.values)); }
  friend OPSMITH_INLINE Self operator/(Self a, Self b) { return Self(native::divide(a.values, b.values)); }
  friend OPSMITH_INLINE MaskLanes operator<(Self a, Self b) { return {native::less(a.values, b.values)}; }
  friend OPSMITH_INLINE MaskLanes operator<=(Self a, Self b) { return {native::at_most(a.values, b.values)}; }
  friend OPSMITH_INLINE MaskLanes is_equal(Self a, Self b) { return {native::equal(a.values, b.values)}; }
  friend OPSMITH_INLINE Self where(MaskLanes mask, Self chosen, Self otherwise) {
    return Self(native::blend(mask.flags, chosen.values, otherwise.values));
  }
  friend OPSMITH_INLINE Self smaller(Self a, Self b) { return Self(native::min(a.values, b.values)); }
  friend OPSMITH_INLINE Self larger(Self a, Self b) { return Self(native::max(a.values, b.values)); }
  friend OPSMITH_INLINE Self fmaf(Self a, Self b, Self c) { return Self(multiply_add(a.values, b.values, c.values)); }
  friend OPSMITH_INLINE Self sqrtf(Self a) { return Self(native::sqrt(a.values)); }
  friend OPSMITH_INLINE Self floorf(Self a) { return Self(native::floor(a.values)); }
  friend OPSMITH_INLINE Self rintf(Self a) { return Self(native::rint(a.values)); }
  friend OPSMITH_INLINE Self fabsf(Self a) {
    return Self(native::as_floats(native::bit_and(native::as_words(a.values), native::splat_word(INT32_MAX))));
  }
  friend OPSMITH_INLINE Self to_float16(Self a) { return Self(native::to_float16(a.values)); }
  friend OPSMITH_INLINE UintLanes bits_of(Self a) { return UintLanes(native::as_words(a.values)); }
  friend OPSMITH_INLINE IntLanes to_integer(Self a) { return IntLanes(native::to_integer(a.values)); }
};

using opsmith::as_signed, opsmith::as_unsigned, opsmith::float_of, opsmith::to_float;

OPSMITH_INLINE FloatLanes float_of(UintLanes bits) { return FloatLanes(native::as_floats(bits.words)); }
OPSMITH_INLINE FloatLanes to_float(IntLanes a) { return FloatLanes(native::to_float(a.words)); }
OPSMITH_INLINE IntLanes as_signed(UintLanes a) { return IntLanes(a.words); }
OPSMITH_INLINE UintLanes as_unsigned(IntLanes a) { return UintLanes(a.words); }

// kLanes elements of any array, from an index on.
struct VectorAt {
  int at;

  OPSMITH_INLINE FloatLanes load(const float* from) const { return FloatLanes(OPSMITH_ISA::load(from + at)); }
  OPSMITH_INLINE UintLanes load(const uint32_t* from) const { return UintLanes(native::load_words(from + at)); }
  OPSMITH_INLINE UintLanes load(const uint8_t* from) const { return UintLanes(native::load_bytes(from + at)); }
  OPSMITH_INLINE void store(float* to, FloatLanes a) const { OPSMITH_ISA::store(to + at, a.values); }
  OPSMITH_INLINE void store(uint32_t* to, UintLanes a) const { native::store_words(to + at, a.words); }
  OPSMITH_INLINE void store(uint8_t* to, UintLanes a) const { native::store_bytes(to + at, a.words); }

  // Words at any alignment.
  OPSMITH_INLINE UintLanes load_words(const char* from) const { return UintLanes(native::load_words(from + 4 * at)); }
  OPSMITH_INLINE void store_words(char* to, UintLanes a) const { native::store_words(to + 4 * at, a.words); }

  OPSMITH_INLINE UintLanes index() const {
    static constexpr uint32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return UintLanes(native::load_words(kCounting)) + static_cast<uint32_t>(at);
  }
};

#endif

// The same for one element.
struct ScalarAt {
  int at;

  OPSMITH_INLINE float load(const float* from) const { return from[at]; }
  OPSMITH_INLINE uint32_t load(const uint32_t* from) const { return from[at]; }
  OPSMITH_INLINE uint32_t load(const uint8_t* from) const { return from[at]; }
  OPSMITH_INLINE void store(float* to, float a) const { to[at] = a; }
  OPSMITH_INLINE void store(uint32_t* to, uint32_t a) const { to[at] = a; }
  OPSMITH_INLINE void store(uint8_t* to, uint32_t a) const { to[at] = static_cast<uint8_t>(a); }

  OPSMITH_INLINE uint32_t load_words(const char* from) const {
    uint32_t word;
    memcpy(&word, from + 4 * at, sizeof word);
    return word;
  }
  OPSMITH_INLINE void store_words(char* to, uint32_t a) const { memcpy(to + 4 * at, &a, sizeof a); }

  OPSMITH_INLINE uint32_t index() const { return static_cast<uint32_t>(at); }
};

// Calls body(VectorAt) on whole vectors from `begin` on, and body(ScalarAt) on the rest up to `end`, which is no less.
template <class Body>
OPSMITH_INLINE void for_each_lane(int begin, int end, Body body) {
#ifdef OPSMITH_HAS_LANES
  const int whole_end = end - ((end - begin) & (kLanes - 1));
  for (int at = begin; at < whole_end; at += kLanes) body(VectorAt{at});
  begin = whole_end;
#endif
  for (; begin < end; ++begin) body(ScalarAt{begin});
}

}  // namespace opsmith::OPSMITH_ISA
