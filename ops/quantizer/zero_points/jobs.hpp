// The pieces of GPTQ that a back end carries out: one matrix product, and steps that are independent for each index.
// gptq.hpp has the maths.
#pragma once

#include <variant>

#include "opsmith/op.hpp"
#include "zero_points/range_search.hpp"

namespace opsmith::quant {

// c[i][j] = alpha * sum over t of a(i, t) * b(j, t), plus c[i][j] if it `accumulates`.
struct Gemm {
  static constexpr int kTile = 64;

  struct Operand {
    const float* data;
    int64_t stride;  // one of these two is 1
    int64_t depth_stride;
    int64_t count;
  };

  Operand a;
  Operand b;
  int64_t depth;
  float* c;
  int64_t pitch;
  float alpha = 1;
  bool accumulates = false;
  bool is_lower = false;  // the tiles above the diagonal are left out

  OPSMITH_INLINE void put(int64_t row, int64_t column, float sum) const {
    float& to = c[row * pitch + column];
    to = accumulates ? to + alpha * sum : alpha * sum;
  }
};

// A diagonal block of a Hessian. Its sums lie in the lower triangle of `square`, and its factor U takes the upper one.
struct HessianBlock {
  float* square;
  int64_t pitch;
  int64_t size;
  int64_t first_column;
  float* diagonal;    // by column. Zero if its input was always zero, or ever not finite
  int32_t* order;     // the columns, from the largest diagonal entry down. U is indexed by their places here
  float* importance;  // by column: its diagonal entry, as damped

  OPSMITH_INLINE float* row(int64_t index) const { return square + index * pitch; }
};

struct CopyDiagonal {
  HessianBlock block;

  OPSMITH_INLINE void operator()(int64_t column) const {
    const float sum = block.row(column)[column];
    block.diagonal[column] = sum < infinity() ? sum : 0.0F;
  }
};

// A sort by counting.
struct OrderColumns {
  HessianBlock block;

  OPSMITH_INLINE void operator()(int64_t column) const {
    const float own = block.diagonal[column];
    int32_t place = 0;
    for (int64_t other = 0; other < column; ++other) place += block.diagonal[other] >= own ? 1 : 0;
    for (int64_t other = column; other < block.size; ++other) place += block.diagonal[other] > own ? 1 : 0;
    block.order[place] = static_cast<int32_t>(column);
  }
};

// Fills a column of the upper triangle: reordered, over the largest entry, and damped. The usual damping, a share of
// the diagonal's mean, would drown the whole matrix where one input is huge, as at an attention sink. So each entry
// gets a share of itself, and a little of the median.
struct DampColumn {
  HessianBlock block;
  float own_share;
  float median_share;

  OPSMITH_INLINE void operator()(int64_t place) const {
    const float largest = block.diagonal[block.order[0]];
    const float unit = largest > 0x1p-100F ? 1 / largest : 0.0F;
    const int32_t column = block.order[place];
    const float own = block.diagonal[column];
    for (int64_t earlier = 0; earlier < place; ++earlier) {
      const int32_t other = block.order[earlier];
      const float sum = other < column ? block.row(column)[other] : block.row(other)[column];
      block.row(earlier)[place] = own > 0 ? sum * unit : 0.0F;
    }
    const float median = block.diagonal[block.order[block.size / 2]] * unit;
    block.importance[column] = own * unit * (1 + own_share) + larger(median_share * median, kLeastPivot);
    block.row(place)[place] = block.importance[column];
  }

  static constexpr float kLeastPivot = 1e-10F;
};

// Finishes columns [begin, end) of U, once the later columns' products have been subtracted from them. The rows of the
// diagonal tile depend on one another, and are one index. Then each row above is an index.
struct FactorPanel {
  static constexpr int kColumns = 32;

  HessianBlock block;
  int64_t begin;
  int64_t end;
  bool is_diagonal;

  OPSMITH_INLINE void operator()(int64_t index) const {
    for (int64_t row = is_diagonal ? end - 1 : index; row >= (is_diagonal ? begin : index); --row) {
      float* own = block.row(row);
      for (int64_t column = end - 1; column >= (is_diagonal ? row : begin); --column) {
        const float* other = block.row(column);
        float rest = own[column];
        for (int64_t later = column + 1; later < end; ++later) rest -= own[later] * other[later];
        own[column] = column == row ? sqrtf(larger(rest, DampColumn::kLeastPivot)) : rest / other[column];
      }
    }
  }
};

// Rounds the columns at places [begin, end) of one row of weights. `errors` is [places, rows from first_row], with the
// block's pitch. For these places it brings the earlier errors times U, unless there are none, and takes their own.
struct RoundPanel {
  static constexpr int kColumns = Gemm::kTile;

  ZeroPointEncoding matrix;
  HessianBlock block;
  float* errors;
  int64_t first_row;
  int64_t begin;
  int64_t end;

  OPSMITH_INLINE void operator()(int64_t index) const {
    const auto count = static_cast<int>(end - begin);
    float* own = errors + begin * block.pitch + index;
    float fed_back[kColumns];
    for (int place = 0; place < count; ++place) fed_back[place] = begin == 0 ? 0.0F : own[place * block.pitch];
    for (int place = 0; place < count; ++place) {
      const float* factor = block.row(begin + place) + begin;
      const int64_t column = block.first_column + block.order[begin + place];
      const float weight = matrix.weight(first_row + index, column);
      const float error = weight - matrix.round(first_row + index, column, weight + fed_back[place] / factor[place]);
      own[place * block.pitch] = error;
      for (int later = place + 1; later < count; ++later) fed_back[later] += error * factor[later];
    }
  }
};

using IndexedJob = std::variant<CopyDiagonal, OrderColumns, DampColumn, FactorPanel, RoundPanel>;

// What each back end provides. No job is empty.
void run(const Context& context, const RangeSearch& job);
void run(const Context& context, const Gemm& job);
void run(const Context& context, const IndexedJob& job, int64_t count);

}  // namespace opsmith::quant
