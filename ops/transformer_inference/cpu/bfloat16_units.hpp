// GEMM microkernels that multiply pairs of bfloat16 and add in float32: AVX512-BF16 and AMX. For kernels.cpp only.
//
// Both go beyond the AVX-512 that this source is compiled for, so they are looked for at run time, and written as
// inline assembly, which needs no compiler flag. The compiler's version stands for that of its assembler.
#pragma once

#include "cpu/microkernel.hpp"

#if defined(OPSMITH_SIMD_AVX512) && (__GNUC__ >= 11 || (__clang_major__ >= 12 && !defined(_MSC_VER)))
#define OPSMITH_HAS_BFLOAT16_UNITS

#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace opsmith::OPSMITH_ISA {

struct Bfloat16Pairs {
  static constexpr int kWordColumns = 2;

  OPSMITH_INLINE static Vector words_of(const Vector* columns) {
    Vector words;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(columns[0]), "v"(columns[1]));
    return words;
  }
};

// Twice the products of a float32 FMA in each instruction. For processors without AMX, such as AMD's Zen 4.
struct Avx512Bf16Unit : Bfloat16Pairs {
  static constexpr int64_t kStripRows = kRegisterRows;
  static constexpr int64_t kStepWords = FmaUnit::kStepWords;

  static bool is_present() {
    uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;  // NOLINT(readability-isolate-declaration)
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 5 & 1U) != 0;
  }

  OPSMITH_INLINE static Vector add_products(Vector a, Vector b, Vector sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  template <int Groups>
  static void multiply(const MicroTile& tile, Prefetcher& upcoming) {
    multiply_in_registers<Avx512Bf16Unit, Groups>(tile, upcoming);
  }
};

// Intel's tile registers, each 16 rows of 16 words. Each is 1 KB of contiguous memory in microkernel.hpp's layouts.
//
//                    B: tmm6  tmm7    two groups of tokens
//     A: tmm4        C: tmm0  tmm2    the strip's rows 0 to 15
//        tmm5           tmm1  tmm3    and 16 to 31
class AmxUnit : public Bfloat16Pairs {
 public:
  static constexpr int64_t kStripRows = 32;
  static constexpr int64_t kStepWords = kLineWords;

  // Linux lets a process use the tiles once it has asked. It refuses if a signal stack is too small to save them.
  static bool is_present() {
#ifdef __linux__
    constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
    constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
    constexpr uint32_t kBf16AndTile = 1U << 22 | 1U << 24;
    uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;  // NOLINT(readability-isolate-declaration)
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kBf16AndTile) == kBf16AndTile &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
  }

  AmxUnit() {
    static constexpr struct alignas(64) {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }
  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;
  ~AmxUnit() { asm volatile("tilerelease"); }

  template <int Groups>
  static void multiply(const MicroTile& tile, Prefetcher& upcoming) {
    start_sums<0>(tile.c, tile.accumulates);
    if constexpr (Groups == 2) start_sums<2>(tile.c + tile.c_stride, tile.accumulates);
    Prefetcher prefetcher = upcoming;
    const int64_t b_stride = tile.b_stride;
    const float* b = tile.b;
    for (const float *a = tile.a, *end = a + tile.depth * kStripRows; a < end; a += 2 * kWords, b += kWords) {
      load_tile<4>(a);
      stream_tile<6>(b);
      add_products<0, 4, 6>();
      load_tile<5>(a + kWords);
      add_products<1, 5, 6>();
      if constexpr (Groups == 2) {
        stream_tile<7>(b + b_stride);
        add_products<2, 4, 7>();
        add_products<3, 5, 7>();
      }
      prefetcher.step();
    }
    upcoming = prefetcher;
    store_sums<0>(tile.c);
    if constexpr (Groups == 2) store_sums<2>(tile.c + tile.c_stride);
  }

 private:
  static constexpr int64_t kWords = 16 * kLineWords;

  template <int Tile>
  OPSMITH_INLINE static void load_tile(const float* from) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(kCacheLine), "i"(Tile) : "memory");
  }

  // With the hint that it is read once, so that it does not push the strip out of the L1 cache.
  template <int Tile>
  OPSMITH_INLINE static void stream_tile(const float* from) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(kCacheLine), "i"(Tile) : "memory");
  }

  template <int C, int A, int B>
  OPSMITH_INLINE static void add_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }

  template <int First>
  OPSMITH_INLINE static void start_sums(const float* c, bool accumulates) {
    if (accumulates) {
      stream_tile<First>(c);
      stream_tile<First + 1>(c + kWords);
    } else {
      asm volatile("tilezero %%tmm%c0\n\ttilezero %%tmm%c1" : : "i"(First), "i"(First + 1));
    }
  }

  template <int First>
  OPSMITH_INLINE static void store_sums(float* c) {  // NOLINT(readability-non-const-parameter)
    asm volatile("tilestored %%tmm%c3, (%0,%2,1)\n\ttilestored %%tmm%c4, (%1,%2,1)"
                 :
                 : "r"(c), "r"(c + kWords), "r"(kCacheLine), "i"(First), "i"(First + 1)
                 : "memory");
  }
};

}  // namespace opsmith::OPSMITH_ISA

#endif
