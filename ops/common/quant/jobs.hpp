// An encoding or a decoding, checked. docs/quantizer-ops.md gives the layout.
#pragma once

#include <cstdint>

#include "common/floats.hpp"
#include "common/layout.hpp"
#include "common/seed.hpp"

namespace opsmith::quant {

struct Grid {
  int64_t rows;
  int64_t columns;
  int64_t group_size;  // at most `columns`, unless that is 0
  int64_t groups;      // in a row
  uint8_t* codes;
  int64_t pitch;

  // Whether the groups and their codes run on from row to row, as if all were one row.
  bool is_seamless(int bits) const {
    return columns % group_size == 0 && columns * bits % 8 == 0 && pitch == columns * bits / 8;
  }

  Grid as_one_row() const { return {1, rows * columns, group_size, rows * groups, codes, rows * pitch}; }
};

struct Encoding {
  Grid grid;
  Floats x;
  Layout layout;  // of x, in the order of its rows
  Seed seed;

  OPSMITH_INLINE bool stochastic() const { return seed.stochastic(); }

  // Draw from it by the column's low half.
  OPSMITH_INLINE RandomKey key_at(int64_t row, int64_t column) const {
    return seed.key().with(static_cast<uint64_t>(row)).around(column);
  }
};

struct Decoding {
  Grid grid;
  const int64_t* chosen;  // null for all the rows
  int64_t out_rows;
  Floats out;
};

inline int64_t columns_of(const Tensor& values) { return values.ndim() == 0 ? 1 : values.size(-1); }

inline int64_t rows_of(const Tensor& values) {
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < values.ndim(); ++axis) rows *= values.size(axis);
  return rows;
}

// Returns the distance between the rows.
inline int64_t require_byte_rows(const Tensor& tensor, int64_t rows, int64_t bytes) {
  tensor.has_type(Type::kUint8).has_shape({rows, bytes});
  require(bytes <= 1 || rows == 0 || tensor.stride(1) == 1, "each row of ", tensor.name(), " must be contiguous");
  return rows <= 1 ? bytes : tensor.stride(0);
}

inline Grid grid_of(const Tensor& codes, int64_t rows, int64_t columns, int64_t group_size, int bits) {
  require(group_size >= 1, "group_size must be 1 or more, but is ", group_size);
  require(columns < int64_t{1} << 58, "a row must have fewer than 2^58 values, but has ", columns);
  group_size = std::clamp<int64_t>(columns, 1, group_size);
  return {rows,
          columns,
          group_size,
          ceil_div(columns, group_size),
          codes.data<uint8_t>(),
          require_byte_rows(codes, rows, ceil_div<int64_t>(columns * bits, 8))};
}

// One value for each group.
template <class Element>
Element* group_values(const Tensor& tensor, Type type, const Grid& grid) {
  return tensor.has_type(type).has_shape({grid.rows, grid.groups}).is_contiguous().template data<Element>();
}

// Threads would otherwise overwrite what others have yet to read, an index that was checked included.
inline void require_apart(const Tensor& values, std::initializer_list<const Tensor*> others) {
  for (const Tensor* other : others) opsmith::require_apart(values, *other);
}

inline Layout row_major_layout(const Tensor& x) {
  if (x.contiguous()) return {};
  std::vector<int> order(static_cast<size_t>(x.ndim()));
  std::iota(order.rbegin(), order.rend(), 0);
  return layout_of(x, order);
}

inline Encoding encoding_of(const Tensor& x, int64_t group_size, const Tensor& codes, int bits, Seed seed) {
  require_floats(x);
  return {grid_of(codes, rows_of(x), columns_of(x), group_size, bits), {x.data(), x.type()}, row_major_layout(x), seed};
}

inline Decoding decoding_of(const Tensor& codes, int64_t group_size, int bits, const Tensor& chosen,
                            const Tensor& out) {
  const int64_t rows = chosen ? codes.has_shape({kAnySize, kAnySize}).size(0) : rows_of(out);
  if (chosen) chosen.has_type(Type::kInt64).has_shape({rows_of(out)}).is_contiguous();
  return {grid_of(codes, rows, columns_of(out), group_size, bits), chosen.data<int64_t>(), rows_of(out),
          floats_of(out)};
}

}  // namespace opsmith::quant
