// The GEMM microkernel: C += A B for a tile whose sums stay in registers. For kernels.cpp only.
//
// A is a strip of rows of weights (or of keys), whose elements are broadcast. B is one or two groups of tokens, with a
// token in each lane. So neither a row-major matrix nor the cache is ever transposed, and no sum crosses lanes.
// Operands are made of 32-bit words, each a float32 or two bfloat16 of neighbouring columns:
//
//     A  [depth / 16][strip's rows][16 words]     B  [group][depth][kLanes tokens]     C  [group][row][kLanes tokens]
#pragma once

#include "common/simd_math.hpp"
#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

inline constexpr int64_t kLineWords = 16;
// With two groups, the sums take three quarters of the registers.
inline constexpr int kRegisterRows = kRegisters * 3 / 8;

struct MicroTile {
  const float* a;
  const float* b;
  int64_t b_stride;  // from group to group, as is c_stride
  float* c;
  int64_t c_stride;
  int64_t depth;     // in words, a multiple of kLineWords
  bool accumulates;  // otherwise C is only written
};

// Asks for a rectangle of memory a few cache lines at a time, so that it arrives while arithmetic goes on.
class Prefetcher {
 public:
  Prefetcher() = default;

  // It is through after `steps` steps at most.
  Prefetcher(const uint8_t* first, int64_t row_bytes, int64_t stride, int64_t rows, int64_t steps)
      : row_(first),
        stride_(stride),
        row_bytes_(row_bytes + (is_aligned(first, kCacheLine) && stride % kCacheLine == 0 ? 0 : kCacheLine - 1)),
        rows_(rows),
        step_bytes_(ceil_div(ceil_div(row_bytes_, kCacheLine), larger(steps / rows, 1)) * kCacheLine) {}

  OPSMITH_INLINE void step() {
    if (rows_ == 0) return;
    for (const int64_t end = smaller(done_ + step_bytes_, row_bytes_); done_ < end; done_ += kCacheLine)
      prefetch(row_ + done_);
    if (done_ < row_bytes_) return;
    done_ = 0;
    row_ += stride_;
    --rows_;
  }

 private:
  const uint8_t* row_ = nullptr;
  int64_t stride_ = 0;
  int64_t row_bytes_ = 0;
  int64_t rows_ = 0;
  int64_t step_bytes_ = 0;
  int64_t done_ = 0;
};

// One step of depth: an outer product. A's rows lie RowStride words apart.
template <class Unit, int RowStride, int Rows, int Groups>
OPSMITH_INLINE void add_outer_product(Vector (&sums)[Rows][Groups], const float* a, const float* b, int64_t b_stride) {
  Vector tokens[Groups];
  for (int group = 0; group < Groups; ++group) tokens[group] = load(b + group * b_stride);
  OPSMITH_UNROLL_TILE
  for (int row = 0; row < Rows; ++row) {
    const Vector weight = splat(a[row * RowStride]);
    for (int group = 0; group < Groups; ++group)
      sums[row][group] = Unit::add_products(weight, tokens[group], sums[row][group]);
  }
}

// Sums start from zero and are added to C at the end, which keeps the rounding error of a long row small.
template <class Unit, int Groups>
OPSMITH_OUT_OF_LINE void multiply_in_registers(const MicroTile& tile, Prefetcher& upcoming) {
  Vector sums[kRegisterRows][Groups];
  OPSMITH_UNROLL_TILE
  for (auto& of_row : sums) {
    for (Vector& sum : of_row) sum = splat(0);
  }
  Prefetcher prefetcher = upcoming;
  const float* a = tile.a;
  const float* b = tile.b;
  const int64_t b_stride = tile.b_stride;
  for (int64_t lines = tile.depth / kLineWords; lines > 0; --lines, a += (kRegisterRows - 1) * kLineWords) {
    for (const float* end = a + kLineWords; a < end; a += Unit::kStepWords, b += Unit::kStepWords * kLanes) {
      prefetcher.step();
      OPSMITH_UNROLL
      for (int64_t word = 0; word < Unit::kStepWords; ++word)
        add_outer_product<Unit, kLineWords>(sums, a + word, b + word * kLanes, b_stride);
    }
  }
  upcoming = prefetcher;
  const bool accumulates = tile.accumulates;
  OPSMITH_UNROLL_TILE
  for (int group = 0; group < Groups; ++group) {
    float* c = tile.c + group * tile.c_stride;
    OPSMITH_UNROLL_TILE
    for (int64_t row = 0; row < kRegisterRows; ++row)
      store(c + row * kLanes, accumulates ? add(load(c + row * kLanes), sums[row][group]) : sums[row][group]);
  }
}

// An arithmetic unit gives the GEMM its operands' format and its microkernel. An object of it lives while a thread
// multiplies. This one takes float32; bfloat16_units.hpp has the others.
struct FmaUnit {
  static constexpr int kWordColumns = 1;
  static constexpr int64_t kStripRows = kRegisterRows;
  static constexpr int64_t kStepWords = 8;  // the depth between two steps of the prefetcher

  // A vector of words from kWordColumns vectors of neighbouring columns.
  OPSMITH_INLINE static Vector words_of(const Vector* columns) { return columns[0]; }
  OPSMITH_INLINE static Vector add_products(Vector a, Vector b, Vector sums) { return multiply_add(a, b, sums); }

  template <int Groups>
  static void multiply(const MicroTile& tile, Prefetcher& upcoming) {
    multiply_in_registers<FmaUnit, Groups>(tile, upcoming);
  }
};

}  // namespace opsmith::OPSMITH_ISA
