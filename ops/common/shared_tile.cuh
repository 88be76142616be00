// A tile of a matrix in shared memory, and the copies that fill and drain it.
#pragma once

#include "common/async_copy.cuh"
#include "common/mma.cuh"

namespace opsmith {

// The elements of a 16-byte vector.
template <class Element>
inline constexpr int kPerVector = 16 / sizeof(Element);

// Eight rows of a column of vectors must lie in different banks. Rows of floats are padded by a vector. 16-bit rows are
// swizzled as TMA does it, since cp.async into padded rows fetches sectors twice: they are cut into panels of up to 128
// bytes, stored one after another, and within a panel a vector's column is XORed with bits of its row.
template <class Element, int Rows, int Columns>
struct SharedTile {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr bool kSwizzled = sizeof(Element) == 2;
  static constexpr int kPanel = kSwizzled && Columns > 64 ? 64 : Columns;
  static constexpr int kPitch = kSwizzled ? kPanel : Columns + kPerVector<Element>;
  static_assert(!kSwizzled || Columns == 16 || Columns == 32 || Columns % 64 == 0);

  // The byte at which element (row + lane_row, column + lane_column) lies. `row` is a multiple of 8, and the two
  // columns have no bit in common. What differs among lanes is kept apart so that the rest folds into an instruction's
  // offset.
  __device__ __forceinline__ static unsigned offset(unsigned row, unsigned lane_row, unsigned column,
                                                    unsigned lane_column) {
    if constexpr (!kSwizzled) return ((row + lane_row) * kPitch + column + lane_column) * sizeof(Element);
    const unsigned swizzle = lane_row % 8 * kPanel / 64 * 16;
    const unsigned lane_panel = Columns > kPanel ? lane_column / kPanel * Rows : 0;
    const unsigned of_lane = (lane_panel + lane_row) * kPanel * 2 + (lane_column % kPanel * 2 ^ swizzle);
    return (column / kPanel * Rows + row) * kPanel * 2 + (of_lane ^ column % kPanel * 2);
  }

  __device__ __forceinline__ const Element* at(int row, int lane_row, int column, int lane_column) const {
    return reinterpret_cast<const Element*>(reinterpret_cast<const char*>(elements) +
                                            offset(row, lane_row, column, lane_column));
  }
  __device__ __forceinline__ Element* at(int row, int lane_row, int column, int lane_column) {
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(elements) + offset(row, lane_row, column, lane_column));
  }

  template <int Threads>
  __device__ __forceinline__ void clear(unsigned thread) {
    constexpr unsigned kVectors = Rows * (Columns / kPanel) * kPitch / kPerVector<Element>;
    for (; thread < kVectors; thread += Threads) reinterpret_cast<uint4*>(elements)[thread] = {};
  }

  alignas(kSwizzled ? 16 * kPanel : 16) Element elements[Rows * (Columns / kPanel) * kPitch];
};

// Small enough that an element's offset within a tile fits 32 bits.
inline constexpr int64_t kLargestRowStride = 1 << 22;

// A matrix in global memory, from a tile's corner on. It may end before the tile does.
template <class Element>
struct GlobalTile {
  Element* data;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;
  // Whether each row is a whole number of aligned vectors, and row_stride is from 0 to kLargestRowStride.
  bool vectorised;
};

// Hides a value's origin from the compiler, which then neither recomputes it in a loop nor hoists its uses out of one.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ __forceinline__ float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Starts the copy of a tile of a vectorised matrix, shared by `Threads` threads, and pads it with zeros: see
// wait_for_copies. If the two types differ, it multiplies by `scale` and converts.
template <int Threads, class To, int Rows, int Columns, class From>
__device__ __forceinline__ void load_vectors(SharedTile<To, Rows, Columns>& to, const GlobalTile<const From>& from,
                                             unsigned thread, float scale = 1) {
  constexpr unsigned kVectors = Columns / kPerVector<From>;
  constexpr int kRowsAtOnce = Threads / kVectors;
  static_assert(Threads % kVectors == 0 && sizeof(To) == sizeof(From));
  const auto first_row = static_cast<int>(thread / kVectors);
  const auto column = static_cast<int>(thread % kVectors * kPerVector<From>);
  const int rows_left = column < from.columns ? from.rows - first_row : 0;
  const auto row_stride = static_cast<unsigned>(from.row_stride);
  const From* first = from.data + (first_row * row_stride + column);
#pragma unroll
  for (int row = 0; row < Rows; row += kRowsAtOnce) {
    if (row + kRowsAtOnce > Rows && first_row + row >= Rows) break;
    const auto* source = reinterpret_cast<const uint4*>(first + row * row_stride);
    auto* target = reinterpret_cast<uint4*>(to.at(row & ~7, first_row + (row & 7), 0, column));
    if constexpr (std::is_same_v<To, From>) {
      copy_async(target, source, row < rows_left);
    } else {
      const auto convert = [scale](uint32_t pair) {
        const float2 wide = unpack<From>(pair);
        return pack<To>(wide.x * scale, wide.y * scale);
      };
      const uint4 pairs = row < rows_left ? __ldg(source) : uint4{};
      *target = {convert(pairs.x), convert(pairs.y), convert(pairs.z), convert(pairs.w)};
    }
  }
}

// The same for a matrix with any strides, with AtOnce elements in flight in each thread. It is the rare case, and holds
// no registers between calls.
template <int Threads, int AtOnce = 1, class To, int Rows, int Columns, class From>
__device__ __forceinline__ void load_elements(SharedTile<To, Rows, Columns>& to, const GlobalTile<const From>& from,
                                              unsigned thread, float scale = 1) {
  constexpr int kAtOnce = Rows * Columns % (AtOnce * Threads) == 0 ? AtOnce : 1;
#pragma unroll 1
  for (unsigned first = opaque(static_cast<int>(thread)); first < Rows * Columns; first += kAtOnce * Threads) {
    From values[kAtOnce];
#pragma unroll
    for (int part = 0; part < kAtOnce; ++part) {
      const auto row = static_cast<int>((first + part * Threads) / Columns);
      const auto column = static_cast<int>((first + part * Threads) % Columns);
      const bool exists = row < from.rows && column < from.columns;
      values[part] = exists ? from.data[row * from.row_stride + column * from.column_stride] : From{};
    }
#pragma unroll
    for (int part = 0; part < kAtOnce; ++part) {
      To& target = *to.at(0, (first + part * Threads) / Columns, 0, (first + part * Threads) % Columns);
      if constexpr (std::is_same_v<To, From>) {
        target = values[part];
      } else {
        target = round_to<To>(widen(values[part]) * scale);
      }
    }
  }
}

// Whichever of the two suits the matrix.
template <int Threads, class To, int Rows, int Columns, class From>
__device__ __forceinline__ void load_tile(SharedTile<To, Rows, Columns>& to, const GlobalTile<const From>& from,
                                          unsigned thread, float scale = 1) {
  if (from.vectorised) {
    load_vectors<Threads>(to, from, thread, scale);
  } else {
    load_elements<Threads>(to, from, thread, scale);
  }
}

// Writes the part of the tile that lies inside `to`.
template <int Threads, class Element, int Rows, int Columns>
__device__ __forceinline__ void store_tile(const GlobalTile<Element>& to,
                                           const SharedTile<Element, Rows, Columns>& from, int thread) {
  if (to.vectorised) {
    constexpr unsigned kVectors = Columns / kPerVector<Element>;
    constexpr int kRowsAtOnce = Threads / kVectors;
    static_assert(Rows % kRowsAtOnce == 0);
    const int first_row = thread / kVectors;
    const int column = thread % kVectors * kPerVector<Element>;
    const int rows_left = column < to.columns ? to.rows - first_row : 0;
    Element* target = to.data + first_row * to.row_stride + column;
#pragma unroll
    for (int row = 0; row < Rows; row += kRowsAtOnce, target += kRowsAtOnce * to.row_stride) {
      const uint4 vector = *reinterpret_cast<const uint4*>(from.at(row & ~7, first_row + (row & 7), 0, column));
      if (row < rows_left) *reinterpret_cast<uint4*>(target) = vector;
    }
  } else {
#pragma unroll 1
    for (unsigned index = thread; index < Rows * Columns; index += Threads) {
      const int row = index / Columns;
      const int column = index % Columns;
      if (row < to.rows && column < to.columns)
        to.data[row * to.row_stride + column * to.column_stride] = *from.at(0, row, 0, column);
    }
  }
}

}  // namespace opsmith
