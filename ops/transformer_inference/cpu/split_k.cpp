// Spreads a product with column-major weights over threads by split-K.
//
// Sharing out the outputs would leave each thread a short piece of every column. Instead the columns are cut into
// splits, so that a thread reads contiguous memory, and a second pass adds the splits' partial sums in order. The cuts
// depend on the sizes alone, so that the number of threads cannot change a result.
#include <algorithm>
#include <memory>

#include "cpu/spreading.hpp"

namespace opsmith::inference {
namespace {

// Threads share out a split's outputs in pieces of this many: whole vectors and whole cache lines.
constexpr int64_t kPieceRows = 16;

struct alignas(64) Piece {
  float sums[kPieceRows];
};

int64_t split_columns_for(int64_t columns, int64_t tokens) {
  // Partial sums cost memory traffic for each token, and many tokens are bound by arithmetic anyway.
  constexpr int64_t kMinColumnsPerToken = 96;
  constexpr int64_t kSplitsWanted = 16;
  // Bounds the rounding error of a running sum.
  constexpr int64_t kMaxColumns = 1024;
  const int64_t splits =
      std::max(std::min(kSplitsWanted, columns / (kMinColumnsPerToken * tokens)), ceil_div(columns, kMaxColumns));
  return ceil_div(columns, 8 * splits) * 8;
}

void multiply_few(const Context& context, const Product& product) {
  const CpuKernels& kernels = kernels_for(context);
  const int64_t rows = product.linear.rows;
  const int64_t pieces = ceil_div(rows, kPieceRows);
  const int64_t split_columns = split_columns_for(product.linear.columns, product.tokens);
  const int64_t splits = ceil_div(product.linear.columns, split_columns);
  // An odd multiple of 256 bytes, so that tokens' sums neither share cache sets nor alias in their low 12 bits.
  const int64_t padded_pieces = ceil_div<int64_t>(pieces, 4) / 2 * 8 + 4;
  // Left uninitialised, so that the thread which fills a cache line is the first to touch it.
  const std::unique_ptr<Piece[]> partials(new Piece[static_cast<size_t>(splits * product.tokens * padded_pieces)]);
  const PartialProduct job{product, splits, split_columns, reinterpret_cast<float*>(partials.get()),
                           padded_pieces * kPieceRows};
  const auto reduce_pieces = [&](int64_t begin, int64_t end) {
    kernels.reduce_splits(job, begin * kPieceRows, std::min(end * kPieceRows, rows));
  };
  const auto multiply_pieces = [&](int64_t begin, int64_t end) {
    for (int64_t split = begin / pieces; split * pieces < end; ++split) {
      kernels.multiply_split(job, split, std::max<int64_t>(begin - split * pieces, 0) * kPieceRows,
                             std::min((end - split * pieces) * kPieceRows, rows));
    }
    if (splits == 1) reduce_pieces(begin, end);
  };
  context.parallel_for(splits * pieces, grain_for(kPieceRows * split_columns * product.tokens), multiply_pieces);
  if (splits == 1) return;
  // The partial sums are in other cores' caches, and the activation is dear, so each counts as several weights.
  constexpr int64_t kCostOfSum = 16;
  context.parallel_for(pieces, grain_for(kCostOfSum * kPieceRows * splits * product.tokens), reduce_pieces);
}

}  // namespace

void multiply_column_major(const Context& context, const Product& job) {
  for (int64_t first = 0; first < job.tokens; first += kMaxPartialTokens)
    multiply_few(context, job.for_tokens(first, kMaxPartialTokens));
}

}  // namespace opsmith::inference
