// Dot products of four bytes in each 32-bit lane, on each processor's instructions. For kernels.cpp only.
//
// Inputs are signed bytes from -127 to 127. A unit has:
//
//     add_products(weights, inputs, partial)   for weights from 0 to 15, or any byte if it kTakesBytes
//     total(partial)                           the 32-bit sums
//     products_of_bytes(codes, inputs)         the 32-bit sums for int8 codes plus kByteOffset
//
// VNNI and sdot go beyond what this source is compiled for, so they are looked for at run time, and written as inline
// assembly, which needs no compiler flag. The compiler's version stands for that of its assembler.
#pragma once

#include "common/simd_native.hpp"
#include "cpu/cpuid.hpp"
#include "cpu/rows.hpp"

#if defined(OPSMITH_SIMD_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#ifdef OPSMITH_HAS_LANES

namespace opsmith::OPSMITH_ISA {

using native::Words;

OPSMITH_INLINE Words splat_byte(uint8_t byte) { return native::splat_word(static_cast<int32_t>(byte * 0x01010101U)); }

// Two's complement plus 8 or 128, which is never negative.
OPSMITH_INLINE Words unsigned_nibbles(Words codes) { return native::bit_xor(codes, splat_byte(0x88)); }
OPSMITH_INLINE Words unsigned_bytes(Words codes) { return native::bit_xor(codes, splat_byte(0x80)); }
OPSMITH_INLINE Words low_nibbles(Words bytes) { return native::bit_and(bytes, splat_byte(0x0f)); }
OPSMITH_INLINE Words high_nibbles(Words bytes) { return low_nibbles(native::shift_right(bytes, 4)); }

// widen_bytes gives each of half a vector's bytes 16 bits. load_first reads no word from `count` on, and gives zeros.
#if defined(OPSMITH_SIMD_AVX512)

#define OPSMITH_MM(name) _mm512_##name

OPSMITH_INLINE Words widen_bytes(const uint8_t* from) { return _mm512_cvtepu8_epi16(load_codes(from)); }
OPSMITH_INLINE Words load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_epi32(static_cast<__mmask16>((1U << smaller(count, kLanes)) - 1), from);
}
OPSMITH_INLINE Words with_signs_of(Words signs, Words bytes) {
  return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), bytes);
}

#elif defined(OPSMITH_SIMD_AVX2)

#define OPSMITH_MM(name) _mm256_##name

OPSMITH_INLINE Words widen_bytes(const uint8_t* from) { return _mm256_cvtepu8_epi16(load_codes(from)); }
OPSMITH_INLINE Words load_first(const float* from, int64_t count) {
  if (count >= kLanes) return native::load_words(from);
  const Words wanted =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return native::as_words(_mm256_maskload_ps(from, wanted));
}
OPSMITH_INLINE Words with_signs_of(Words signs, Words bytes) { return _mm256_sign_epi8(bytes, signs); }

#else

OPSMITH_INLINE Words widen_bytes(const uint8_t* from) { return vreinterpretq_s32_u16(vmovl_u8(vld1_u8(from))); }
OPSMITH_INLINE Words load_first(const float* from, int64_t count) {
  if (count >= kLanes) return native::load_words(from);
  const float lanes[kLanes] = {from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
  return native::load_words(lanes);
}

#endif

// What the units with an instruction for all four products share.
struct WholeDots {
  static constexpr bool kTakesBytes = true;
  static constexpr int kCentre = 0;

  OPSMITH_INLINE static Words total(Words partial) { return partial; }
};

#ifdef OPSMITH_MM

// pmaddubsw, which every x86 with AVX2 has. Partial sums have 16 bits, and a pair of whole bytes could saturate them.
struct MaddDots {
  static constexpr bool kTakesBytes = false;
  static constexpr int kByteOffset = 0;
  // 32 products of nibbles fit 16 bits only if the nibbles are signed: 32 * 8 * 127 < 2^15. So the GEMM starts from
  // -kCentre times the inputs' sums, and lets the additions wrap around.
  static constexpr int kCentre = 8;

  OPSMITH_INLINE static Words start(Words input_sums) {
    return OPSMITH_MM(mullo_epi16)(input_sums, OPSMITH_MM(set1_epi16)(-kCentre));
  }
  OPSMITH_INLINE static Words add_products(Words weights, Words inputs, Words partial) {
    partial = OPSMITH_MM(add_epi16)(partial, OPSMITH_MM(maddubs_epi16)(weights, inputs));
#ifdef __GNUC__
    asm("" : "+v"(partial));  // gcc would reorder an unrolled loop's additions, and run out of registers
#endif
    return partial;
  }
  OPSMITH_INLINE static Words total(Words partial) {
    return OPSMITH_MM(madd_epi16)(partial, OPSMITH_MM(set1_epi16)(1));
  }
  OPSMITH_INLINE static Words products_of_bytes(Words codes, Words inputs) {
    return total(OPSMITH_MM(maddubs_epi16)(OPSMITH_MM(abs_epi8)(codes), with_signs_of(codes, inputs)));
  }
};

#if defined(OPSMITH_HAS_NEW_ASSEMBLER) || (_MSC_VER >= 1940 && !defined(__clang__))
#define OPSMITH_HAS_VNNI

// vpdpbusd: AVX512-VNNI, or AVX-VNNI beside AVX2.
struct VnniDots : WholeDots {
  static constexpr int kByteOffset = 128;

  // A processor with AVX-512 runs AVX2 code only to act as an older one.
  static bool is_present() {
    const bool has_avx512 = has_bit(features(0).ebx, 16);
    return kLanes == 16 ? has_bit(features(0).ecx, 11) : !has_avx512 && has_bit(features(1).eax, 4);
  }

  OPSMITH_INLINE static Words add_products(Words weights, Words inputs, Words partial) {
#if defined(_MSC_VER) && defined(OPSMITH_SIMD_AVX512)
    partial = _mm512_dpbusd_epi32(partial, weights, inputs);
#elif defined(_MSC_VER)
    partial = _mm256_dpbusd_avx_epi32(partial, weights, inputs);
#elif defined(OPSMITH_SIMD_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(weights), "v"(inputs));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(weights), "x"(inputs));
#endif
    return partial;
  }
  OPSMITH_INLINE static Words products_of_bytes(Words codes, Words inputs) {
    return add_products(unsigned_bytes(codes), inputs, native::splat_word(0));
  }
};

#endif

#undef OPSMITH_MM

#else

// Arm's sdot, from Armv8.2 on. Both of its operands are signed.
struct SdotDots : WholeDots {
  static constexpr int kByteOffset = 0;

  static bool is_present() {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    constexpr unsigned long kDotProduct = 1UL << 20;  // HWCAP_ASIMDDP
    return (getauxval(AT_HWCAP) & kDotProduct) != 0;
#else
    return false;
#endif
  }

  OPSMITH_INLINE static Words add_products(Words weights, Words inputs, Words partial) {
#ifdef __ARM_FEATURE_DOTPROD
    partial = vdotq_s32(partial, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(weights), "w"(inputs));
#endif
    return partial;
  }
  OPSMITH_INLINE static Words products_of_bytes(Words codes, Words inputs) {
    return add_products(codes, inputs, native::splat_word(0));
  }
};

#endif

}  // namespace opsmith::OPSMITH_ISA

#endif
