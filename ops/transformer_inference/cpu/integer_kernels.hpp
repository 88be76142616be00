// Chooses the integer kernels of this processor. For kernels.cpp only.
#pragma once

#include "cpu/gemm.hpp"
#include "cpu/integer_amx.hpp"
#include "cpu/integer_gemv.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::IntegerKernels;

#ifdef OPSMITH_HAS_LANES
template <class Dots, class Unit = IntegerUnit<Dots>>
constexpr IntegerKernels integers_on(int64_t min_tokens) {
  return {quantize_for_gemv,
          integer_gemv<Dots>,
          {min_tokens, kLanes, kGemmGroups, Unit::kStripRows, Unit::kWordColumns, kGroupColumns, integer_group_words,
           pack_integer_inputs<Dots>, multiply_block<Unit>}};
}
#endif

inline const IntegerKernels* find_integer_kernels() {
#ifdef OPSMITH_HAS_AMX
  static constexpr IntegerKernels kAmx = integers_on<VnniDots, IntegerAmxUnit>(7);
  if (VnniDots::is_present() && Tiles::are_present()) return &kAmx;
#endif
#ifdef OPSMITH_HAS_VNNI
  static constexpr IntegerKernels kVnni = integers_on<VnniDots>(8);
  if (VnniDots::is_present()) return &kVnni;
#endif
#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)
  static constexpr IntegerKernels kMadd = integers_on<MaddDots>(8);
  return &kMadd;
#elif defined(OPSMITH_HAS_LANES)
  static constexpr IntegerKernels kSdot = integers_on<SdotDots>(4);
  return SdotDots::is_present() ? &kSdot : nullptr;
#else
  return nullptr;
#endif
}

inline const IntegerKernels* integer_kernels() {
  static const IntegerKernels* const found = find_integer_kernels();
  return found;
}

}  // namespace opsmith::OPSMITH_ISA
