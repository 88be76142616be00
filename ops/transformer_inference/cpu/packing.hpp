// Lays weights and inputs out as the microkernel's operands, in an arithmetic unit's format. For kernels.cpp only.
//
// Depth is padded with zeros to whole runs. Where a strip has too few rows, what fills it gives sums that nobody reads.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/microkernel.hpp"
#include "cpu/transpose.hpp"
#include "cpu/weight_codec.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::Linear;

// Some rows and columns of a matrix. The first column starts a run.
struct WeightBlock {
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

// Where a word of a row goes, in strips of `depth` words one after another.
template <class Unit>
OPSMITH_INLINE int64_t place_in_strips(int64_t row, int64_t word, int64_t depth) {
  const int64_t within = row % Unit::kStripRows;
  return (row - within) * depth + (word / kLineWords * Unit::kStripRows + within) * kLineWords + word % kLineWords;
}

template <class Element>
OPSMITH_OUT_OF_LINE void widen_with_zeros(const Element* from, int64_t count, float (&to)[kLanes]) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = lane < count ? widen_at(from + lane) : 0.0F;
}

// Zeros stand in for what lies beyond `count` elements, which may be none or fewer.
template <class Element>
OPSMITH_INLINE Vector load_at_most(const Element* from, int64_t count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  widen_with_zeros(from, count, lanes);
  return load(lanes);
}

// vector(index) gives the run's floats.
template <class Unit, class Source>
OPSMITH_INLINE void store_run(float* to, Source vector) {
  OPSMITH_UNROLL
  for (int64_t word = 0; word < kRun / Unit::kWordColumns; word += kLanes) {
    Vector columns[Unit::kWordColumns];
    for (int64_t part = 0; part < Unit::kWordColumns; ++part)
      columns[part] = vector(word / kLanes * Unit::kWordColumns + part);
    store(to + word / kLineWords * Unit::kStripRows * kLineWords + word % kLineWords, Unit::words_of(columns));
  }
}

template <class Unit, class Run>
void pack_row_major(const Linear& linear, const WeightBlock& block, int64_t /*depth*/, float* strip) {
  constexpr int64_t kRunWords = kRun / Unit::kWordColumns * Unit::kStripRows;
  const int64_t row_bytes = linear.row_bytes();
  const int64_t groups = Run::kCoding == Coding::kFloats ? 0 : linear.groups();
  const int64_t end = block.column + block.columns;
  const int64_t first_run = block.column / kRun;
  const int64_t end_run = end / kRun;
  for (int64_t index = 0; index < Unit::kStripRows; ++index) {
    const int64_t row = block.row + smaller(index, block.rows - 1);
    const uint8_t* bytes = linear.weight.as<uint8_t>() + row * row_bytes;
    const float* scales = linear.scales + row * groups;
    float* to = strip + index * kLineWords;
    for (int64_t run = first_run; run < end_run; ++run, to += kRunWords) {
      Run weights;
      weights.open(bytes + run * Run::kBytes);
      if constexpr (Run::kCoding != Coding::kFloats) {
        const GroupScale group =
            group_scale<Run::kCoding>(scales[run * kRun >> linear.group_shift], linear.zero_point_mask());
        store_run<Unit>(to, [&](int64_t vector) {
          return times(group.centred<Run::kCoding>(weights.vector(vector)), splat(group.scale));
        });
      } else if constexpr (Unit::kWordColumns == 2) {
        memcpy(to, bytes + run * Run::kBytes, Run::kBytes);
      } else {
        store_run<Unit>(to, [&](int64_t vector) { return weights.vector(vector); });
      }
    }
    if (end % kRun == 0) continue;
    float rest[kRun] = {};
    for (int64_t column = end_run * kRun; column < end; ++column) rest[column % kRun] = linear.at(row, column);
    store_run<Unit>(to, [&](int64_t vector) { return load(rest + vector * kLanes); });
  }
}

// Several strips at once, so that each cache line of the matrix is read only once.
template <class Unit, class Element>
void pack_column_major(const Linear& linear, const WeightBlock& block, int64_t depth, float* strips) {
  const int64_t stride = linear.rows;
  const Element* weights = linear.weight.as<Element>() + block.column * stride + block.row;
  const int64_t padded_rows = round_up(block.rows, Unit::kStripRows);
  for (int64_t word = 0; word < depth; word += kLanes) {
    for (int64_t row = 0; row < padded_rows; row += kLanes) {
      Vector squares[Unit::kWordColumns][kLanes];
      for (int64_t part = 0; part < Unit::kWordColumns; ++part) {
        const int64_t column = word * Unit::kWordColumns + part * kLanes;
        const Element* from = weights + column * stride + row;
        if (column + kLanes <= block.columns && block.row + row + kLanes <= stride) {
          OPSMITH_UNROLL_TILE
          for (int64_t index = 0; index < kLanes; ++index) squares[part][index] = load(from + index * stride);
        } else {
          float edge[kLanes][kLanes];
          for (int64_t index = 0; index < kLanes; ++index)
            widen_with_zeros(from + index * stride, column + index < block.columns ? block.rows - row : 0, edge[index]);
          OPSMITH_UNROLL_TILE
          for (int64_t index = 0; index < kLanes; ++index) squares[part][index] = load(edge[index]);
        }
        transpose(squares[part]);
      }
      float* to = strips + place_in_strips<Unit>(row, word, depth);
      int64_t within = row % Unit::kStripRows;
      OPSMITH_UNROLL_TILE
      for (int64_t index = 0; index < kLanes; ++index) {
        Vector columns[Unit::kWordColumns];
        for (int part = 0; part < Unit::kWordColumns; ++part) columns[part] = squares[part][index];
        store(to, Unit::words_of(columns));
        to += kLineWords + (++within % Unit::kStripRows == 0 ? Unit::kStripRows * (depth - kLineWords) : 0);
      }
    }
  }
}

// A unit of pairs takes no floats but bfloat16.
template <class Unit>
auto weight_packer(const Linear& linear) {
  if (linear.coded())
    return with_coded_run(linear.coding, [](auto run) { return &pack_row_major<Unit, typename decltype(run)::type>; });
  const auto for_floats = [&](auto element) {
    return linear.column_major ? &pack_column_major<Unit, decltype(element)>
                               : &pack_row_major<Unit, FloatRun<decltype(element)>>;
  };
  if constexpr (Unit::kWordColumns == 2) {
    return for_floats(Bfloat16{});
  } else {
    return with_element(linear.weight.type, for_floats);
  }
}

// Makes a group of `depth` words from the first `columns` floats of each token's row. A null row counts as zeros.
template <class Unit>
void pack_group(const float* const (&rows)[kLanes], int64_t columns, int64_t depth, float* group) {
  for (int64_t word = 0; word < depth; word += kLanes) {
    float* square = group + word * kLanes;
    for (int64_t token = 0; token < kLanes; ++token) {
      Vector parts[Unit::kWordColumns];
      for (int64_t part = 0; part < Unit::kWordColumns; ++part) {
        const int64_t column = word * Unit::kWordColumns + part * kLanes;
        parts[part] = rows[token] == nullptr ? splat(0) : load_at_most(rows[token] + column, columns - column);
      }
      store(square + token * kLanes, Unit::words_of(parts));
    }
    transpose(square, kLanes, square, kLanes);
  }
}

}  // namespace opsmith::OPSMITH_ISA
