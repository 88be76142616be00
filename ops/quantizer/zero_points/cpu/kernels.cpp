#include "zero_points/cpu/kernels.hpp"

#include "common/simd_lanes.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using quant::Gemm;

constexpr int kTile = Gemm::kTile;
constexpr int kDepth = 64;  // both packed operands fit the first level of cache
constexpr int kMicroRows = 4;

using Packed = float[kDepth][kTile];

int at_most(int64_t count, int limit) { return static_cast<int>(count < limit ? count : limit); }

// Zeros fill a tile that is short.
void pack(const Gemm::Operand& operand, int64_t first, int64_t first_term, int terms, Packed& to) {
  const int count = at_most(operand.count - first, kTile);
  const float* from = operand.data + first * operand.stride + first_term * operand.depth_stride;
  if (count < kTile) memset(to, 0, sizeof to);
  if (operand.stride == 1 && count == kTile) {
    for (int term = 0; term < terms; ++term) memcpy(to[term], from + term * operand.depth_stride, sizeof to[term]);
    return;
  }
  for (int index = 0; index < count; ++index) {
    for (int term = 0; term < terms; ++term)
      to[term][index] = from[index * operand.stride + term * operand.depth_stride];
  }
}

// The microkernel: kMicroRows rows of two vectors stay in registers.
OPSMITH_INLINE void multiply_packed(const float* a, const float* b, int terms, float* c) {
  Vector sums[kMicroRows][2];
  for (int row = 0; row < kMicroRows; ++row) {
    sums[row][0] = load(c + row * kTile);
    sums[row][1] = load(c + row * kTile + kLanes);
  }
  for (int term = 0; term < terms; ++term, a += kTile, b += kTile) {
    const Vector left = load(b);
    const Vector right = load(b + kLanes);
    const auto add = [&](int row) {
      sums[row][0] = multiply_add(splat(a[row]), left, sums[row][0]);
      sums[row][1] = multiply_add(splat(a[row]), right, sums[row][1]);
    };
    add(0);
    add(1);
    add(2);
    add(3);
  }
  for (int row = 0; row < kMicroRows; ++row) store_two(c + row * kTile, sums[row][0], sums[row][1]);
}

}  // namespace

// A group of each row is transposed, so that a lane has a row.
void search_rows(const quant::RangeSearch& job, int64_t first_row) {
  const quant::Grid& grid = job.source.grid;
  const int rows = at_most(grid.rows - first_row, kSearchedRows);
  float values[quant::kMaxZeroPointGroup][kSearchedRows];
  uint32_t codes[quant::kMaxZeroPointGroup][kSearchedRows];
  uint32_t words[kSearchedRows] = {};
  for (int64_t group = 0; group < grid.groups; ++group) {
    const int64_t begin = group * grid.group_size;
    const int count = at_most(grid.columns - begin, static_cast<int>(grid.group_size));
    uint32_t* stored = job.words + first_row * grid.groups + group;
    for (int row = 0; row < rows; ++row) {
      for_each_offset(job.source.layout, (first_row + row) * grid.columns + begin, count,
                      [&](int index, int64_t offset) { values[index][row] = job.source.x.get(offset); });
      if (job.tries_present_ranges) words[row] = stored[row * grid.groups];
    }
    for_each_lane(0, rows, [&](auto at) {
      const auto value = [&](int index) { return at.load(values[index]); };
      const auto put = [&](int index, auto code) { at.store(codes[index], code); };
      at.store(words, job.encode_group(at.load(words), begin, count, value, put));
    });
    for (int row = 0; row < rows; ++row) {
      stored[row * grid.groups] = words[row];
      job.pack(first_row + row, begin, count, &codes[0][row], kSearchedRows);
    }
  }
}

void multiply_tile(const Gemm& job, int64_t first_row, int64_t first_column) {
  const int rows = at_most(job.a.count - first_row, kTile);
  const int columns = at_most(job.b.count - first_column, kTile);
  alignas(64) Packed a;
  alignas(64) Packed b;
  alignas(64) float sums[kTile][kTile] = {};
  for (int64_t first_term = 0; first_term < job.depth; first_term += kDepth) {
    const int terms = at_most(job.depth - first_term, kDepth);
    pack(job.a, first_row, first_term, terms, a);
    pack(job.b, first_column, first_term, terms, b);
    for (int column = 0; column < columns; column += 2 * kLanes) {
      for (int row = 0; row < rows; row += kMicroRows)
        multiply_packed(&a[0][row], &b[0][column], terms, &sums[row][column]);
    }
  }
  const Gemm own = job;  // a copy, which the stores cannot be changing
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) own.put(first_row + row, first_column + column, sums[row][column]);
  }
}

}  // namespace opsmith::OPSMITH_ISA
