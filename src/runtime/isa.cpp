#include "runtime/isa.hpp"

#include <array>
#include <bit>
#include <string>

#include "opsmith/abi.h"
#include "os/environment.hpp"
#include "runtime/call_error.hpp"

// MinGW's headers define _M_X64 too.
#if defined(_M_X64) && defined(_MSC_VER)
#include <immintrin.h>
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace opsmith::runtime {

#if defined(__x86_64__) || defined(_M_X64)
namespace {

struct CpuidLeaf {
  uint32_t eax, ebx, ecx, edx;
};

#ifdef _MSC_VER
CpuidLeaf cpuid(int leaf) {
  std::array<int, 4> words{};
  __cpuidex(words.data(), leaf, 0);
  return std::bit_cast<CpuidLeaf>(words);
}

uint32_t saved_registers() { return static_cast<uint32_t>(_xgetbv(0)); }
#else
CpuidLeaf cpuid(int leaf) {
  CpuidLeaf words{};
  __cpuid_count(leaf, 0, words.eax, words.ebx, words.ecx, words.edx);
  return words;
}

uint32_t saved_registers() {
  uint32_t low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

constexpr uint32_t kFmaXsaveAvxF16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29;  // leaf 1, ecx
constexpr uint32_t kAvx2 = 1U << 5;                                               // leaf 7, ebx
constexpr uint32_t kAvx512FDqBwVl = 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31;    // leaf 7, ebx
constexpr uint32_t kYmmState = 0x06;
constexpr uint32_t kZmmState = 0xe6;

constexpr bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

}  // namespace

int32_t detect_isa() {
  if (cpuid(0).eax < 7 || !has_all(cpuid(1).ecx, kFmaXsaveAvxF16c)) return OPSMITH_ISA_BASELINE;
  // Wide registers are of use only if the system saves them when it switches threads.
  const uint32_t saved = saved_registers();
  const uint32_t extensions = cpuid(7).ebx;
  if (!has_all(extensions, kAvx2) || !has_all(saved, kYmmState)) return OPSMITH_ISA_BASELINE;
  return has_all(extensions, kAvx512FDqBwVl) && has_all(saved, kZmmState) ? OPSMITH_ISA_AVX512 : OPSMITH_ISA_AVX2;
}
#elif defined(__aarch64__) || defined(_M_ARM64)
int32_t detect_isa() { return OPSMITH_ISA_NEON; }
#else
int32_t detect_isa() { return OPSMITH_ISA_BASELINE; }
#endif

int32_t cap_isa(int32_t isa, std::string_view cap) {
  if (cap.empty() || cap == "avx512") return isa;
  if (cap == "avx2") return isa == OPSMITH_ISA_AVX512 ? int32_t{OPSMITH_ISA_AVX2} : isa;
  if (cap == "baseline") return OPSMITH_ISA_BASELINE;
  refuse("OPSMITH_CPU is '" + std::string(cap) +
         "', but must be baseline, avx2 or avx512; unset it to use the best "
         "instruction set of this machine");
}

int32_t allowed_isa() { return cap_isa(detect_isa(), environment_variable("OPSMITH_CPU")); }

}  // namespace opsmith::runtime
