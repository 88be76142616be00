// Intel's eight tile registers, as inline assembly. For kernels.cpp only.
#pragma once

#include "cpu/cpuid.hpp"
#include "cpu/rows.hpp"

#if defined(OPSMITH_SIMD_AVX512) && defined(OPSMITH_HAS_NEW_ASSEMBLER)
#define OPSMITH_HAS_AMX

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace opsmith::OPSMITH_ISA {

// A thread may use the tiles while one of these lives. In memory, a tile's rows are cache lines in a row.
// Tiles 0 to 3 are for C, 4 and 5 for A, and 6 and 7 for B.
class Tiles {
 public:
  static constexpr int64_t kWords = 256;  // of a whole tile

  // Linux lets a process use the tiles once it has asked. It refuses if a signal stack is too small to save them.
  static bool are_present() {
#ifdef __linux__
    constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
    constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
    constexpr uint32_t kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
    return (features(0).edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
  }

  // One product takes `depth` words, 16 at most.
  explicit Tiles(int64_t depth) {
    const auto a_bytes = static_cast<uint16_t>(4 * depth);
    const auto b_rows = static_cast<uint8_t>(depth);
    const struct alignas(64) {
      uint8_t palette[16];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } configuration{{1}, {64, 64, 64, 64, a_bytes, a_bytes, 64, 64}, {16, 16, 16, 16, 16, 16, b_rows, b_rows}};
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
  ~Tiles() { asm volatile("tilerelease"); }

  template <int Tile>
  OPSMITH_INLINE static void load(const float* from) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(kCacheLine), "i"(Tile) : "memory");
  }

  // With the hint that it is read once, so that it does not push the strip out of the L1 cache.
  template <int Tile>
  OPSMITH_INLINE static void stream(const float* from) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(kCacheLine), "i"(Tile) : "memory");
  }

  template <int C, int A, int B>
  OPSMITH_INLINE static void add_bfloat16_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }

  // A's bytes are unsigned, and B's signed.
  template <int C, int A, int B>
  OPSMITH_INLINE static void add_byte_products() {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }

  template <int Tile>
  OPSMITH_INLINE static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  OPSMITH_INLINE static void store(float* to) {  // NOLINT(readability-non-const-parameter)
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(kCacheLine), "i"(Tile) : "memory");
  }
};

}  // namespace opsmith::OPSMITH_ISA

#endif
