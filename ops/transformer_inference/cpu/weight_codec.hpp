// Gives a run of weights as vectors of floats, however they are stored. For kernels.cpp only.
#pragma once

#include <type_traits>

#include "common/simd_math.hpp"
#include "common/tiles.hpp"
#include "cpu/decoding.hpp"

namespace opsmith::OPSMITH_ISA {

constexpr bool is_integer(Coding coding) { return coding == Coding::kInt8 || coding == Coding::kInt4; }

// A group's scale and zero point, for values in units of unit_of(coding).
struct GroupScale {
  float scale;
  float zero;

  template <Coding Codes>
  OPSMITH_INLINE Vector centred(Vector codes) const {
    return is_integer(Codes) ? add(codes, splat(-zero)) : codes;
  }
};

template <Coding Codes>
OPSMITH_INLINE GroupScale group_scale(float word, uint32_t zero_point_mask) {
  if constexpr (!is_integer(Codes)) return {word * unit_of(Codes), 0};
  const auto bits = reinterpret_bits<uint32_t>(word);
  return {reinterpret_bits<float>(bits & ~zero_point_mask) * unit_of(Codes),
          value_of(Codes, bits & zero_point_mask) / unit_of(Codes)};
}

template <Coding Codes>
class CodedRun {
 public:
  static constexpr Coding kCoding = Codes;
  static constexpr int64_t kBytes = kRun * bits_of(Codes) / 8;

#ifdef OPSMITH_SIMD_BASELINE
  OPSMITH_INLINE void open(const uint8_t* run) { decode_run<Codes>(run, values_); }
  OPSMITH_INLINE Vector vector(int64_t index) const { return load(values_ + index * kLanes); }

 private:
  float values_[kRun];
#else
  OPSMITH_INLINE void open(const uint8_t* run) { run_ = run; }
  OPSMITH_INLINE Vector vector(int64_t index) const { return decode<Codes>(run_, index); }

 private:
  const uint8_t* run_;
#endif
};

template <class Element>
class FloatRun {
 public:
  static constexpr Coding kCoding = Coding::kFloats;
  static constexpr int64_t kBytes = kRun * sizeof(Element);

  OPSMITH_INLINE void open(const uint8_t* run) {
    run_ = reinterpret_cast<const Element*>(run);
    if constexpr (kWidensAtOnce) widen_tile<kRun>(run_, values_);
  }
  OPSMITH_INLINE Vector vector(int64_t index) const {
    return kWidensAtOnce ? load(values_ + index * kLanes) : load(run_ + index * kLanes);
  }

 private:
#ifdef OPSMITH_SIMD_BASELINE
  static constexpr bool kWidensAtOnce = sizeof(Element) < sizeof(float);
#else
  static constexpr bool kWidensAtOnce = false;
#endif

  float values_[kRun];
  const Element* run_;
};

// Calls body(std::type_identity<CodedRun<coding>>{}).
template <class Body>
OPSMITH_INLINE auto with_coded_run(Coding coding, Body body) {
#if !defined(OPSMITH_SIMD_AVX2) && !defined(OPSMITH_SIMD_AVX512)  // these always have integer kernels
  if (coding == Coding::kInt8) return body(std::type_identity<CodedRun<Coding::kInt8>>{});
  if (coding == Coding::kInt4) return body(std::type_identity<CodedRun<Coding::kInt4>>{});
#endif
  if (coding == Coding::kFp8) return body(std::type_identity<CodedRun<Coding::kFp8>>{});
  return body(std::type_identity<CodedRun<Coding::kFp6>>{});
}

}  // namespace opsmith::OPSMITH_ISA
