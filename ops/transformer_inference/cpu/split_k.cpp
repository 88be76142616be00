// Spreads a product with column-major weights over threads by split-K.
//
// Sharing out the outputs alone would leave each thread a short piece of every column. So the columns are cut into
// splits too, and a second pass adds the splits' partial sums in order. The cuts depend on the sizes alone, so that the
// number of threads cannot change a result.
#include <algorithm>
#include <bit>
#include <memory>

#include "cpu/parallel.hpp"

namespace opsmith::inference {
namespace {

struct alignas(64) Piece {
  float sums[kPieceRows];
};

// A power of two. With as many splits as threads, each reads contiguous memory, which is the fastest.
int64_t splits_for(const Product& product) {
  constexpr int64_t kMaxSplits = 16;
  // But a split writes a float for each output and token. That is kept to 1/16 of the weights that it reads, and to
  // less for a token or two.
  const int64_t min_bytes = 64 * std::max<int64_t>(product.tokens, 3);
  const int64_t columns = product.linear.columns;
  const int64_t affordable = std::min(kMaxSplits, columns * size_of(product.linear.weight.type) / min_bytes);
  // Bounds the rounding error of a running sum.
  constexpr int64_t kMaxColumns = 1024;
  return static_cast<int64_t>(std::max(std::bit_floor(static_cast<uint64_t>(affordable)),
                                       std::bit_ceil(static_cast<uint64_t>(ceil_div(columns, kMaxColumns)))));
}

}  // namespace

void multiply_split_k(const Context& context, const Product& product) {
  const CpuKernels& kernels = kernels_for(context);
  const int64_t rows = product.linear.rows;
  const int64_t pieces = ceil_div(rows, kPieceRows);
  const int64_t split_columns = ceil_div(product.linear.columns, 8 * splits_for(product)) * 8;
  const int64_t splits = ceil_div(product.linear.columns, split_columns);
  // Left uninitialised, so that the thread which fills a cache line is the first to touch it.
  const std::unique_ptr<Piece[]> partials(
      splits == 1 ? nullptr : new Piece[static_cast<size_t>(splits * product.tokens * pieces)]);
  const PartialProduct job{product, splits, split_columns, reinterpret_cast<float*>(partials.get()),
                           pieces * kPieceRows};

  const auto multiply_pieces = [&](int64_t begin, int64_t end) {
    for (int64_t split = begin / pieces; split * pieces < end; ++split) {
      kernels.multiply_split(job, split, std::max<int64_t>(begin - split * pieces, 0) * kPieceRows,
                             std::min((end - split * pieces) * kPieceRows, rows));
    }
  };
  context.parallel_for(splits * pieces, grain_for(kPieceRows * split_columns * product.tokens), multiply_pieces);
  if (splits == 1) return;
  // The partial sums are in other cores' caches, so each counts as several weights.
  constexpr int64_t kCostOfSum = 16;
  context.parallel_for(pieces, grain_for(kCostOfSum * kPieceRows * splits * product.tokens),
                       [&](int64_t begin, int64_t end) {
                         kernels.reduce_splits(job, begin * kPieceRows, std::min(end * kPieceRows, rows));
                       });
}

}  // namespace opsmith::inference
