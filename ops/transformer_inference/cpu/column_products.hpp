// GEMV and small GEMM for column-major weights, on one thread. For kernels.cpp only.
//
// Memory holds one column after another: all the weights of input 0, then those of input 1, and so on. The product is
// a series of AXPYs, sums[token] += x[token][column] * weight[:, column]. A tile of weights, a few vectors from each of
// a panel of columns, is widened once and stays in registers while the tokens pass. The sums stay in the L1 cache.
// Every output adds its terms in the order of the columns, so the tiling cannot change a result.
#pragma once

#include "cpu/products.hpp"

// A tile stays in registers only if its loops are unrolled.
#ifdef __GNUC__
#define OPSMITH_UNROLL_TILE _Pragma("GCC unroll 8")
#else
#define OPSMITH_UNROLL_TILE
#endif

namespace opsmith::OPSMITH_ISA {

using inference::PartialProduct;

inline constexpr int kPanelColumns = kRegisters / 4;
inline constexpr int kTileVectors = 3;
inline constexpr int64_t kTileOutputs = int64_t{kTileVectors} * kLanes;
inline constexpr int64_t kBlockSums = 4608;  // 18 KB

// The outputs whose sums fit the L1 cache together. With one token that is usually all of them.
struct OutputBlock {
  int64_t outputs;
  int64_t tokens;
  int64_t column_stride;  // of the weights
  int64_t sum_stride;     // from one token to the next
  float* sums;
};

// `inputs` is [tokens, Columns].
template <int Columns, int Vectors, class Element>
OPSMITH_INLINE void add_tile(const OutputBlock& block, const Element* weights, const float* inputs, float* sums) {
  Vector tile[Columns][Vectors];
  OPSMITH_UNROLL_TILE
  for (int column = 0; column < Columns; ++column) {
    for (int64_t v = 0; v < Vectors; ++v) tile[column][v] = load(weights + column * block.column_stride + v * kLanes);
  }
  for (int64_t token = 0; token < block.tokens; ++token, inputs += Columns, sums += block.sum_stride) {
    Vector own[Vectors];
    for (int64_t v = 0; v < Vectors; ++v) own[v] = load(sums + v * kLanes);
    OPSMITH_UNROLL_TILE
    for (int column = 0; column < Columns; ++column) {
      const Vector input = splat(inputs[column]);
      for (int v = 0; v < Vectors; ++v) own[v] = multiply_add(tile[column][v], input, own[v]);
    }
    for (int64_t v = 0; v < Vectors; ++v) store(sums + v * kLanes, own[v]);
  }
}

// The block is a copy, so that the compiler knows that storing sums leaves it alone.
template <int Columns, class Element>
void add_panel(const OutputBlock block, const Element* weights, const float* x, int64_t x_stride) {
  // Packed, since rows of x that lie a power of two apart would compete for one set of the cache.
  float inputs[inference::kMaxPartialTokens * Columns];
  for (int64_t token = 0; token < block.tokens; ++token)
    memcpy(inputs + token * Columns, x + token * x_stride, Columns * sizeof(float));

  // Prefetching runs a fixed distance ahead, and carries on into the next panel.
  const int64_t distance = smaller(block.outputs, 1024 / sizeof(Element));
  const int64_t to_next_panel = Columns * block.column_stride - block.outputs;
  int64_t output = 0;
  for (; output + kTileOutputs <= block.outputs; output += kTileOutputs) {
    const int64_t ahead = output + distance + (output + distance < block.outputs ? 0 : to_next_panel);
    for (int column = 0; column < Columns; ++column)
      prefetch_all(weights + column * block.column_stride + ahead, kTileOutputs);
    add_tile<Columns, kTileVectors>(block, weights + output, inputs, block.sums + output);
  }
  for (; output + kLanes <= block.outputs; output += kLanes)
    add_tile<Columns, 1>(block, weights + output, inputs, block.sums + output);
  for (; output < block.outputs; ++output) {
    for (int column = 0; column < Columns; ++column) {
      const float weight = widen(weights[column * block.column_stride + output]);
      for (int64_t token = 0; token < block.tokens; ++token)
        block.sums[token * block.sum_stride + output] += weight * inputs[token * Columns + column];
    }
  }
}

template <class Element>
void multiply_split_typed(const PartialProduct& job, int64_t split, int64_t begin, int64_t end) {
  const Linear& linear = job.product.linear;
  const int64_t tokens = job.product.tokens;
  const int64_t end_column = smaller((split + 1) * job.split_columns, linear.columns);
  const int64_t blocks = ceil_div(end - begin, kBlockSums / tokens / kTileOutputs * kTileOutputs);
  const int64_t block_outputs = ceil_div(end - begin, blocks * kTileOutputs) * kTileOutputs;
  alignas(kCacheLine) float sums[kBlockSums];
  for (int64_t first = begin; first < end; first += block_outputs) {
    const OutputBlock block{smaller(block_outputs, end - first), tokens, linear.rows, block_outputs, sums};
    memset(sums, 0, static_cast<size_t>(tokens * block_outputs) * sizeof(float));
    const Element* weights = linear.weight.as<Element>() + first;
    int64_t column = split * job.split_columns;
    for (; column + kPanelColumns <= end_column; column += kPanelColumns)
      add_panel<kPanelColumns>(block, weights + column * linear.rows, job.product.x + column, linear.columns);
    for (; column < end_column; ++column)
      add_panel<1>(block, weights + column * linear.rows, job.product.x + column, linear.columns);
    for (int64_t token = 0; token < tokens; ++token) {
      memcpy(job.sums_of(split, token) + first, sums + token * block_outputs,
             static_cast<size_t>(block.outputs) * sizeof(float));
    }
  }
}

inline void multiply_split(const PartialProduct& job, int64_t split, int64_t begin, int64_t end) {
  with_element(job.product.linear.weight.type,
               [&](auto element) { multiply_split_typed<decltype(element)>(job, split, begin, end); });
}

inline void reduce_splits(const PartialProduct& job, int64_t begin, int64_t end) {
  for (int64_t token = 0; token < job.product.tokens; ++token) {
    float* sums = job.sums_of(0, token);
    for (int64_t split = 1; split < job.splits; ++split) {
      const float* more = job.sums_of(split, token);
      for (int64_t row = begin; row < end; row += kLanes) store(sums + row, add(load(sums + row), load(more + row)));
    }
    for (int64_t row = begin; row < end; row += kStripTiles)
      finish(job.product, token, row, smaller(kStripTiles, end - row), sums + row);
  }
}

}  // namespace opsmith::OPSMITH_ISA
