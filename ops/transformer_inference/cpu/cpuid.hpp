// What an x86 has beyond the instruction set that this source is compiled for. For kernels.cpp only.
#pragma once

#include "common/simd.hpp"

#if defined(OPSMITH_SIMD_AVX2) || defined(OPSMITH_SIMD_AVX512)

// Whether inline assembly may name AVX-VNNI, AVX512-BF16 and AMX.
#if __GNUC__ >= 11 || (__clang_major__ >= 12 && !defined(_MSC_VER))
#define OPSMITH_HAS_NEW_ASSEMBLER
#endif

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

namespace opsmith::OPSMITH_ISA {

struct Features {
  uint32_t eax, ebx, ecx, edx;
};

// CPUID's leaf 7, which AVX2 implies. A subleaf that the processor lacks is all zeros.
inline Features features(int subleaf) {
  Features words{};
#ifdef _MSC_VER
  int registers[4];
  __cpuidex(registers, 7, subleaf);
  memcpy(&words, registers, sizeof words);
#else
  __cpuid_count(7, subleaf, words.eax, words.ebx, words.ecx, words.edx);
#endif
  return words;
}

inline bool has_bit(uint32_t word, int bit) { return (word >> bit & 1U) != 0; }

}  // namespace opsmith::OPSMITH_ISA

#endif
