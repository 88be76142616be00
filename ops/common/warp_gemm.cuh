// A warp's matrix products over tiles in shared memory: on tensor cores for 16-bit operands, and by FMA, in the same
// register layout, for float32. They are the two that attention needs, S = A Bᵀ and O += S B.
#pragma once

#include "common/shared_tile.cuh"
#include "common/warp.cuh"

namespace opsmith {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The shuffle tells the compiler that the lanes agree, so that what follows from it can live in uniform registers.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

// The four 8 by 8 quarters of a tile's 16 by 16 block, in the order down then across, or across then down.
template <bool Transposed, class Tile>
__device__ __forceinline__ uint4 load_down(const Tile& tile, int row, int column) {
  return load_matrices<Transposed>(tile.at(row, lane_index() % 16, column, lane_index() / 16 * 8));
}
template <bool Transposed, class Tile>
__device__ __forceinline__ uint4 load_across(const Tile& tile, int row, int column) {
  return load_matrices<Transposed>(tile.at(row, lane_index() / 16 * 8 + lane_index() % 8, column, lane_index() & 8));
}

// A Rows by Columns matrix of floats in a warp's registers, as mma.sync leaves it. Lane 4g + t holds rows g, g + 8, ...
// and, of each, columns 2t, 2t + 1, 2t + 8, 2t + 9, ... So the four lanes of a quad share a row.
template <int Rows, int Columns>
struct Fragment {
  static constexpr int kRows = Rows / 8;
  static constexpr int kColumns = Columns / 4;
  float at[kRows][kColumns] = {};

  // Where this lane's at[i][j] lies in the matrix.
  __device__ __forceinline__ static int row(int i) { return 8 * i + lane_index() / 4; }
  __device__ __forceinline__ static int column(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }

  // Calls body(at[i][j], i, j) for each of this lane's elements.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) body(at[i][j], i, j);
    }
  }

  // The matrix whose elements are value(i, j).
  template <class Value>
  __device__ __forceinline__ static Fragment of(Value value) {
    Fragment made;
    made.for_each([&](float& element, int i, int j) { element = value(i, j); });
    return made;
  }

  // One MMA, onto the 16 by 8 block whose first element in this lane is at[i][j].
  template <class Operand>
  __device__ __forceinline__ void add_product(int i, int j, const uint4& a, uint32_t b0, uint32_t b1) {
    float4 c{at[i][j], at[i][j + 1], at[i + 1][j], at[i + 1][j + 1]};
    multiply_add<Operand>(c, a, b0, b1);
    at[i][j] = c.x;
    at[i][j + 1] = c.y;
    at[i + 1][j] = c.z;
    at[i + 1][j + 1] = c.w;
  }

  // Reads the matrix, or its transpose, that starts at a tile's given row and column, which are multiples of 16.
  template <bool Transposed, class Element, int TileRows, int TileColumns>
  __device__ __forceinline__ void load(const SharedTile<Element, TileRows, TileColumns>& tile, int first_row,
                                       int first_column) {
    if constexpr (std::is_same_v<Element, float>) {
      for_each([&](float& value, int i, int j) {
        value = *tile.at(first_row, Transposed ? column(j) : row(i), first_column, Transposed ? row(i) : column(j));
      });
    } else {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
#pragma unroll
        for (int j = 0; j < kColumns; j += 4) {
          const uint4 pairs = Transposed ? load_across<true>(tile, first_row + 4 * j, first_column + 8 * i)
                                         : load_down<false>(tile, first_row + 8 * i, first_column + 4 * j);
          set_pair(i, j, unpack<Element>(pairs.x));
          set_pair(i + 1, j, unpack<Element>(pairs.y));
          set_pair(i, j + 2, unpack<Element>(pairs.z));
          set_pair(i + 1, j + 2, unpack<Element>(pairs.w));
        }
      }
    }
  }

  template <class Element>
  __device__ __forceinline__ void store(SharedTile<Element, Rows, Columns>& tile) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; j += 2) {
        Element* to = tile.at(8 * i, row(0), 4 * j, column(0));
        if constexpr (std::is_same_v<Element, float>) {
          *reinterpret_cast<float2*>(to) = {at[i][j], at[i][j + 1]};
        } else {
          *reinterpret_cast<uint32_t*>(to) = pack<Element>(at[i][j], at[i][j + 1]);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ void set_pair(int i, int j, float2 pair) {
    at[i][j] = pair.x;
    at[i][j + 1] = pair.y;
  }
};

// A value for each row of a Fragment, as the accumulator that an MMA starts from. That operand is four neighbouring
// registers, two for each row. The shuffles hide that those two are equal, or the compiler would keep one and copy it
// before every MMA.
template <int Rows>
class RowStart {
 public:
  template <class Value>
  __device__ __forceinline__ void set(Value value) {
    block_.for_each(
        [&](float& element, int i, int j) { element = j == 0 ? value(i) : __shfl_xor_sync(kAllLanes, value(i), 1); });
  }

  __device__ __forceinline__ float operator()(int i, int j) const { return block_.at[i][j % 2]; }

 private:
  Fragment<Rows, 8> block_;
};

// A Rows by Depth matrix that is the left operand of many products. In 16 bits it is held in registers.
template <class Operand, int Rows, int Depth>
struct LeftOperand {
  uint4 blocks[Rows / 16][Depth / 16];

  template <int TileRows>
  __device__ __forceinline__ void load(const SharedTile<Operand, TileRows, Depth>& tile, int first_row) {
#pragma unroll
    for (int m = 0; m < Rows / 16; ++m) {
#pragma unroll
      for (int k = 0; k < Depth / 16; ++k) blocks[m][k] = load_down<false>(tile, first_row + 16 * m, 16 * k);
    }
  }

  // c += this bᵀ, for b's Columns rows from `first_row` on.
  template <int Columns, int TileRows>
  __device__ __forceinline__ void times_transposed(Fragment<Rows, Columns>& c,
                                                   const SharedTile<Operand, TileRows, Depth>& b, int first_row) const {
#pragma unroll
    for (int k = 0; k < Depth / 16; ++k) {
#pragma unroll
      for (int n = 0; n < Columns / 16; ++n) {
        const uint4 right = load_across<false>(b, first_row + 16 * n, 16 * k);
#pragma unroll
        for (int m = 0; m < Rows / 16; ++m) {
          c.template add_product<Operand>(2 * m, 4 * n, blocks[m][k], right.x, right.y);
          c.template add_product<Operand>(2 * m, 4 * n + 2, blocks[m][k], right.z, right.w);
        }
      }
    }
  }
};

// In float32 it stays in shared memory, which must not change while it is in use.
template <int Rows, int Depth>
struct LeftOperand<float, Rows, Depth> {
  const float* elements;

  template <int TileRows>
  __device__ __forceinline__ void load(const SharedTile<float, TileRows, Depth>& tile, int first_row) {
    elements = tile.at(first_row, 0, 0, 0);
  }

  template <int Columns, int TileRows>
  __device__ __forceinline__ void times_transposed(Fragment<Rows, Columns>& c,
                                                   const SharedTile<float, TileRows, Depth>& b, int first_row) const {
    // Each 16 terms are summed apart, so that rounding errors grow more slowly with the depth.
#pragma unroll 1
    for (int first = 0; first < Depth; first += 16) {
      Fragment<Rows, Columns> part;
#pragma unroll 2
      for (int k = first; k < first + 16; k += 4) {
        part.for_each([&](float& sum, int i, int j) {
          const float4 left = *reinterpret_cast<const float4*>(elements + c.row(i) * b.kPitch + k);
          const float4 right = *reinterpret_cast<const float4*>(b.at(first_row, c.column(j), k, 0));
          sum = fmaf(left.w, right.w, fmaf(left.z, right.z, fmaf(left.y, right.y, fmaf(left.x, right.x, sum))));
        });
      }
      c.for_each([&](float& sum, int i, int j) { sum += part.at[i][j]; });
    }
  }
};

// c += a b, for b's Depth rows from `first_row` on. `a` is rounded to b's type.
template <int Rows, int Columns, int Depth, class Operand, int TileRows>
__device__ __forceinline__ void add_product(Fragment<Rows, Columns>& c, const Fragment<Rows, Depth>& a,
                                            const SharedTile<Operand, TileRows, Columns>& b, int first_row) {
  if constexpr (std::is_same_v<Operand, float>) {
    Fragment<Rows, Columns> part;
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
      for (int k = 0; k < a.kColumns; ++k) {
        const float* right = b.at(first_row, k / 2 * 8 + owner * 2 + k % 2, 0, 0);
        float left[Rows / 8];
#pragma unroll
        for (int i = 0; i < Rows / 8; ++i) left[i] = __shfl_sync(kAllLanes, a.at[i][k], owner, 4);
        part.for_each([&](float& sum, int i, int j) {
          const float2 pair = *reinterpret_cast<const float2*>(right + c.column(j & ~1));
          sum = fmaf(left[i], j % 2 == 0 ? pair.x : pair.y, sum);
        });
      }
    }
    c.for_each([&](float& sum, int i, int j) { sum += part.at[i][j]; });
  } else {
#pragma unroll
    for (int k = 0; k < Depth / 16; ++k) {
      uint4 left[Rows / 16];
#pragma unroll
      for (int m = 0; m < Rows / 16; ++m) {
        const auto pair = [&](int i, int j) {
          return pack<Operand>(a.at[2 * m + i][4 * k + j], a.at[2 * m + i][4 * k + j + 1]);
        };
        left[m] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
      }
#pragma unroll
      for (int n = 0; n < Columns / 16; ++n) {
        const uint4 right = load_down<true>(b, first_row + 16 * k, 16 * n);
#pragma unroll
        for (int m = 0; m < Rows / 16; ++m) {
          c.template add_product<Operand>(2 * m, 4 * n, left[m], right.x, right.y);
          c.template add_product<Operand>(2 * m, 4 * n + 2, left[m], right.z, right.w);
        }
      }
    }
  }
}

// Combines a value over the four lanes that share a row of a Fragment.
template <class Combine>
__device__ __forceinline__ float reduce_row(float value, Combine combine) {
  return reduce_lanes(value, combine, 1, 4);
}

}  // namespace opsmith
