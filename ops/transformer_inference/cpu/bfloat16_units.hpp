// GEMM microkernels that multiply pairs of bfloat16 and add in float32: AVX512-BF16 and AMX. For kernels.cpp only.
//
// Both go beyond the AVX-512 that this source is compiled for, so they are looked for at run time, and written as
// inline assembly, which needs no compiler flag.
#pragma once

#include "cpu/amx.hpp"
#include "cpu/microkernel.hpp"

#ifdef OPSMITH_HAS_AMX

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

  static bool is_present() { return has_bit(features(1).eax, 5); }

  OPSMITH_INLINE static Vector add_products(Vector a, Vector b, Vector sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  template <int Groups>
  static void multiply(const MicroTile& tile, Prefetcher& upcoming) {
    multiply_in_registers<Avx512Bf16Unit, Groups>(tile, upcoming);
  }
};

// Each tile has 16 rows of 16 words, and is 1 KB of contiguous memory in microkernel.hpp's layouts.
//
//                    B: tmm6  tmm7    two groups of tokens
//     A: tmm4        C: tmm0  tmm2    the strip's rows 0 to 15
//        tmm5           tmm1  tmm3    and 16 to 31
class AmxUnit : public Bfloat16Pairs {
 public:
  static constexpr int64_t kStripRows = 32;
  static constexpr int64_t kStepWords = kLineWords;

  template <int Groups>
  static void multiply(const MicroTile& tile, Prefetcher& upcoming) {
    start_sums<0>(tile.c, tile.accumulates);
    if constexpr (Groups == 2) start_sums<2>(tile.c + tile.c_stride, tile.accumulates);
    Prefetcher prefetcher = upcoming;
    const int64_t b_stride = tile.b_stride;
    const float* b = tile.b;
    for (const float *a = tile.a, *end = a + tile.depth * kStripRows; a < end; a += 2 * kWords, b += kWords) {
      Tiles::load<4>(a);
      Tiles::stream<6>(b);
      Tiles::add_bfloat16_products<0, 4, 6>();
      Tiles::load<5>(a + kWords);
      Tiles::add_bfloat16_products<1, 5, 6>();
      if constexpr (Groups == 2) {
        Tiles::stream<7>(b + b_stride);
        Tiles::add_bfloat16_products<2, 4, 7>();
        Tiles::add_bfloat16_products<3, 5, 7>();
      }
      prefetcher.step();
    }
    upcoming = prefetcher;
    store_sums<0>(tile.c);
    if constexpr (Groups == 2) store_sums<2>(tile.c + tile.c_stride);
  }

 private:
  static constexpr int64_t kWords = Tiles::kWords;

  template <int First>
  OPSMITH_INLINE static void start_sums(const float* c, bool accumulates) {
    if (accumulates) {
      Tiles::stream<First>(c);
      Tiles::stream<First + 1>(c + kWords);
    } else {
      Tiles::zero<First>();
      Tiles::zero<First + 1>();
    }
  }

  template <int First>
  OPSMITH_INLINE static void store_sums(float* c) {
    Tiles::store<First>(c);
    Tiles::store<First + 1>(c + kWords);
  }

  Tiles tiles_{kLineWords};
};

}  // namespace opsmith::OPSMITH_ISA

#endif
