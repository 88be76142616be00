// The small float32 GEMM that all of attention's products go through.
#pragma once

#include "common/simd_math.hpp"

namespace opsmith::OPSMITH_ISA {

// A micro-kernel keeps this many rows of two vectors in registers.
inline constexpr int kGemmRows = kRegisters / 4;

// c[rows, columns] = a[rows, depth] b[depth, columns]. Elements of `a` are broadcast, so it may have any strides.
struct Gemm {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  int64_t b_pitch;
  float* c;
  int64_t c_pitch;

  // Rounds `rows` up to kGemmRows and `columns` up to kLanes. If `add`, it adds to c.
  void run(int rows, int columns, int depth, bool add = false) const {
    // Long sums are made in pieces, so that rounding errors grow more slowly and b's piece stays in the L1 cache.
    constexpr int kPiece = 64;
    for (int first = 0; first < depth; first += kPiece, add = true) {
      const int last = first + kPiece < depth ? first + kPiece : depth;
      for (int column = 0; column < columns; column += 2 * kLanes) {
        for (int row = 0; row < rows; row += kGemmRows) {
          if (columns - column > kLanes) {
            micro_kernel<2>(row, column, first, last, add);
          } else {
            micro_kernel<1>(row, column, first, last, add);
          }
        }
      }
    }
  }

 private:
  template <int Vectors>
  OPSMITH_INLINE void micro_kernel(int row, int column, int first, int last, bool add_to_c) const {
    Vector sums[kGemmRows][Vectors];
    for (auto& of_row : sums) {
      for (Vector& value : of_row) value = splat(0);
    }
    const float* left = a + row * a_row_stride + first * a_depth_stride;
    const float* right = b + first * b_pitch + column;
    for (int k = first; k < last; ++k, left += a_depth_stride, right += b_pitch) {
      Vector loaded[Vectors];
      for (int j = 0; j < Vectors; ++j) loaded[j] = load(right + j * kLanes);
      for (int i = 0; i < kGemmRows; ++i) {
        const Vector factor = splat(left[i * a_row_stride]);
        for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(factor, loaded[j], sums[i][j]);
      }
    }
    float* to = c + row * c_pitch + column;
    const int64_t pitch = c_pitch;
    for (int i = 0; i < kGemmRows; ++i, to += pitch) {
      for (int j = 0; j < Vectors; ++j)
        store(to + j * kLanes, add_to_c ? add(load(to + j * kLanes), sums[i][j]) : sums[i][j]);
    }
  }
};

}  // namespace opsmith::OPSMITH_ISA
