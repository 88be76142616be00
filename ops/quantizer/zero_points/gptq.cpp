#include "zero_points/gptq.hpp"

#include <algorithm>

namespace opsmith::quant {
namespace {

// A wider Hessian is cut down to its diagonal blocks, which bounds the memory and the work for each weight.
constexpr int64_t kMaxBlockSize = 4096;

int64_t block_size_for(int64_t columns) { return ceil_div(columns, ceil_div(columns, kMaxBlockSize)); }

// An odd number of cache lines, so that a column is spread over the cache's sets.
int64_t pitch_for(int64_t columns) { return (ceil_div<int64_t>(block_size_for(columns), 16) | 1) * 16; }

}  // namespace

int64_t Hessian::floats_for(int64_t columns) {
  return (columns + block_size_for(columns)) * pitch_for(columns) + 3 * columns;
}

Hessian::Hessian(const Context& context, float* memory, int64_t columns)
    : device_(context.device().index),
      columns_(columns),
      block_size_(block_size_for(columns)),
      pitch_(pitch_for(columns)),
      squares_(memory),
      errors_(squares_ + columns * pitch_),
      vectors_(errors_ + block_size_ * pitch_) {}

void Hessian::require_own_device(const Context& context) const {
  require(device_ == context.device().index, "hessian was made on device ", device_, ", but the call runs on device ",
          context.device().index);
}

HessianBlock Hessian::block_at(int64_t first_column) const {
  return {squares_ + first_column * pitch_,
          pitch_,
          std::min(block_size_, columns_ - first_column),
          first_column,
          vectors_ + first_column,
          reinterpret_cast<int32_t*>(vectors_ + columns_ + first_column),
          vectors_ + 2 * columns_ + first_column};
}

void Hessian::accumulate(const Context& context, const float* x, int64_t tokens) {
  require_own_device(context);
  require(!is_factored_, "hessian takes no more inputs once it has encoded a matrix");
  for (int64_t first = 0; first < columns_ && tokens > 0; first += block_size_) {
    const HessianBlock block = block_at(first);
    const Gemm::Operand inputs{x + first, 1, columns_, block.size};
    run(context, Gemm{inputs, inputs, tokens, block.square, pitch_, 1, tokens_ > 0, true});
  }
  tokens_ += tokens;
}

// A blocked Cholesky factorization, from the last columns to the first.
void Hessian::factor(const Context& context, const HessianBlock& block) const {
  // The fewer inputs there are to a column, the more of their correlation is chance. With a handful, so is their size.
  const auto tokens = static_cast<float>(tokens_);
  const float own_share = 0.08F + 0.4F * static_cast<float>(block.size) / tokens;
  const float median_share = std::max(0.01F, 8 / tokens * (1 + own_share));
  run(context, CopyDiagonal{block}, block.size);
  run(context, OrderColumns{block}, block.size);
  run(context, DampColumn{block, own_share, median_share}, block.size);
  for (int64_t end = block.size; end > 0; end -= FactorPanel::kColumns) {
    const int64_t begin = std::max<int64_t>(end - FactorPanel::kColumns, 0);
    if (end < block.size) {
      const Gemm::Operand above{block.row(0) + end, pitch_, 1, end};
      const Gemm::Operand beside{block.row(begin) + end, pitch_, 1, end - begin};
      run(context, Gemm{above, beside, block.size - end, block.row(0) + begin, pitch_, -1, true});
    }
    run(context, FactorPanel{block, begin, end, true}, 1);
    if (begin > 0) run(context, FactorPanel{block, begin, end, false}, begin);
  }
}

void Hessian::round(const Context& context, const ZeroPointEncoding& matrix, const HessianBlock& block) const {
  for (int64_t first_row = 0; first_row < matrix.source.grid.rows; first_row += pitch_) {
    const int64_t rows = std::min(pitch_, matrix.source.grid.rows - first_row);
    for (int64_t begin = 0; begin < block.size; begin += RoundPanel::kColumns) {
      const int64_t end = std::min(begin + RoundPanel::kColumns, block.size);
      const Gemm::Operand factor{block.row(0) + begin, 1, pitch_, end - begin};
      if (begin > 0) run(context, Gemm{factor, {errors_, 1, pitch_, rows}, begin, errors_ + begin * pitch_, pitch_});
      run(context, RoundPanel{matrix, block, errors_, first_row, begin, end}, rows);
    }
  }
}

void Hessian::encode(const Context& context, const ZeroPointEncoding& matrix) {
  require_own_device(context);
  require(tokens_ > 0, "hessian has had no inputs");
  for (int64_t first = 0; first < columns_ && !is_factored_; first += block_size_) factor(context, block_at(first));
  is_factored_ = true;
  run(context, RangeSearch{matrix, block_at(0).importance});
  for (int64_t first = 0; first < columns_; first += block_size_) round(context, matrix, block_at(first));
}

}  // namespace opsmith::quant
