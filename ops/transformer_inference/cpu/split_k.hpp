// The two passes of a product with column-major weights, on one thread. For kernels.cpp only.
//
// Memory holds one column after another: all the weights of input 0, then those of input 1, and so on. The order of an
// output's terms depends on the split alone, so neither blocks nor threads can change a result.
#pragma once

#include "cpu/split_k_panels.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::kPieceRows;
using inference::PartialProduct;

// Outputs are taken in blocks whose sums fit the L1 cache. They are kept on the stack: beside another thread's sums,
// each core's hardware prefetcher would keep taking lines from the other.
inline constexpr int64_t kBlockSums = 12288;

inline void finish_all(const Product& job, int64_t token, int64_t first, int64_t count, float* sums) {
  for (int64_t row = 0; row < count; row += kPiece)
    epilogue(job, token, first + row, smaller(kPiece, count - row), sums + row);
}

template <class Element>
void multiply_split_typed(const PartialProduct& job, int64_t split, int64_t begin, int64_t end) {
  const Linear& linear = job.product.linear;
  const int64_t tokens = job.product.tokens;
  const int64_t column = split * job.split_columns;
  const int64_t blocks = ceil_div(end - begin, kBlockSums / tokens / kPieceRows * kPieceRows);
  const int64_t block_outputs = ceil_div(end - begin, blocks * kPieceRows) * kPieceRows;
  // A little more, so that tokens' sums do not alias in the low 12 bits of their addresses.
  constexpr int64_t kSkew = 64;
  alignas(kCacheLine) float sums[kBlockSums + inference::kMaxPartialTokens * kSkew];
  for (int64_t first = begin; first < end; first += block_outputs) {
    const ColumnBlock<Element> block{.weights = linear.weight.as<Element>() + column * linear.rows + first,
                                     .column_stride = linear.rows,
                                     .x = job.product.x + column,
                                     .x_stride = linear.columns,
                                     .sums = sums,
                                     .sum_stride = block_outputs + (block_outputs % 512 == 0 ? kSkew : 0),
                                     .tokens = tokens,
                                     .columns = smaller(job.split_columns, linear.columns - column),
                                     .outputs = smaller(block_outputs, end - first)};
    memset(sums, 0, static_cast<size_t>(tokens * block.sum_stride) * sizeof(float));
    add_block(block);
    for (int64_t token = 0; token < tokens; ++token) {
      float* own = sums + token * block.sum_stride;
      if (job.splits == 1) {
        finish_all(job.product, token, first, block.outputs, own);
      } else {
        memcpy(job.sums_of(split, token) + first, own,
               static_cast<size_t>(ceil_div<int64_t>(block.outputs, kLanes)) * sizeof(Vector));
      }
    }
  }
}

inline void multiply_split(const PartialProduct& job, int64_t split, int64_t begin, int64_t end) {
  with_element(job.product.linear.weight.type,
               [&](auto element) { multiply_split_typed<decltype(element)>(job, split, begin, end); });
}

// The partial sums lie in other cores' caches, so they are all asked for before the first is needed, and only read.
inline void reduce_splits(const PartialProduct& job, int64_t begin, int64_t end) {
  constexpr int64_t kGathered = kPiece;
  for (int64_t token = 0; token < job.product.tokens; ++token) {
    for (int64_t split = 0; split < job.splits; ++split) prefetch_all(job.sums_of(split, token) + begin, end - begin);
  }
  for (int64_t token = 0; token < job.product.tokens; ++token) {
    for (int64_t first = begin; first < end; first += kGathered) {
      const int64_t count = smaller(kGathered, end - first);
      float sums[kGathered] = {};
      for (int64_t split = 0; split < job.splits; ++split) {
        const float* partial = job.sums_of(split, token) + first;
        for (int64_t row = 0; row < count; row += kLanes) store(sums + row, add(load(sums + row), load(partial + row)));
      }
      finish_all(job.product, token, first, count, sums);
    }
  }
}

}  // namespace opsmith::OPSMITH_ISA
