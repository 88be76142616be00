// GEMV and small GEMM for column-major weights, on one thread. For kernels.cpp only.
//
// Memory holds one column after another: all the weights of input 0, then those of input 1, and so on. The product is
// a series of AXPYs, sums[token] += x[token][column] * weight[:, column]. They are taken a panel at a time, so that a
// sum is loaded and stored once for several columns. A panel has one column from each part of the split, which makes
// memory a few long streams, as hardware prefetchers want it:
//
//     columns ->  | 0 1 2 ...   | 0 1 2 ...   | 0 1 2 ...   | 0 1 2 ...   |    the panel that takes each
//
// The order of an output's terms depends on the split alone, so neither tiling nor threads can change a result.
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
// Three quarters of the registers hold a panel's inputs for this many tokens, or this many vectors of its weights.
inline constexpr int kTileSide = 3;
// Outputs are taken in blocks with at most this many sums, which stay in the L2 cache while the panels pass.
inline constexpr int64_t kBlockSums = 36864;
inline constexpr int64_t kPrefetchBytes = 512;

// Columns that lie `spacing` apart, cut down to a block of outputs.
template <class Element>
struct Panel {
  const Element* weights;
  const float* x;
  float* sums;
  int64_t outputs;
  int64_t tokens;
  int64_t spacing;
  int64_t column_stride;  // of the weights
  int64_t x_stride;       // from one token to the next, as is the next
  int64_t sum_stride;

  OPSMITH_INLINE const Element* column(int index) const { return weights + index * spacing * column_stride; }
  OPSMITH_INLINE float input(int64_t token, int index) const { return x[token * x_stride + index * spacing]; }

  // Runs a fixed distance ahead of `output`, and carries on into the next panel.
  template <int Columns>
  OPSMITH_INLINE void prefetch_ahead(int64_t output, int64_t count) const {
    int64_t ahead = output + smaller(outputs, kPrefetchBytes / int64_t{sizeof(Element)});
    if (ahead >= outputs) ahead += column_stride - outputs;
    for (int index = 0; index < Columns; ++index) prefetch_all(column(index) + ahead, count);
  }
};

// For few tokens: their inputs stay in registers while the weights pass. Returns the number of outputs done.
template <int Columns, int Tokens, class Element>
int64_t add_panel_gemv(const Panel<Element> panel) {
  constexpr int64_t kLine = kCacheLine / sizeof(Element);
  Vector inputs[Tokens][Columns];
  for (int token = 0; token < Tokens; ++token) {
    for (int column = 0; column < Columns; ++column) inputs[token][column] = splat(panel.input(token, column));
  }
  int64_t line = 0;
  for (; line + kLine <= panel.outputs; line += kLine) {
    panel.template prefetch_ahead<Columns>(line, kLine);
    OPSMITH_UNROLL
    for (int64_t offset = 0; offset < kLine; offset += kLanes) {
      float* sums = panel.sums + line + offset;
      Vector own[Tokens];
      for (int token = 0; token < Tokens; ++token) own[token] = load(sums + token * panel.sum_stride);
      OPSMITH_UNROLL_TILE
      for (int column = 0; column < Columns; ++column) {
        const Vector weight = load(panel.column(column) + line + offset);
        for (int token = 0; token < Tokens; ++token)
          own[token] = multiply_add(weight, inputs[token][column], own[token]);
      }
      for (int token = 0; token < Tokens; ++token) store(sums + token * panel.sum_stride, own[token]);
    }
  }
  return line;
}

// For more tokens: a tile of weights is widened once, and stays in registers while the tokens pass. Starts at `output`,
// and returns the first that no whole tile covers.
template <int Columns, int Vectors, class Element>
int64_t add_panel_gemm(const Panel<Element> panel, int64_t output) {
  constexpr int64_t kOutputs = int64_t{Vectors} * kLanes;
  if (output + kOutputs > panel.outputs) return output;
  // Packed, since rows of x that lie a power of two apart would compete for one set of the cache.
  float inputs[inference::kMaxPartialTokens][Columns];
  for (int64_t token = 0; token < panel.tokens; ++token) {
    for (int column = 0; column < Columns; ++column) inputs[token][column] = panel.input(token, column);
  }
  for (; output + kOutputs <= panel.outputs; output += kOutputs) {
    panel.template prefetch_ahead<Columns>(output, kOutputs);
    Vector tile[Columns][Vectors];
    OPSMITH_UNROLL_TILE
    for (int column = 0; column < Columns; ++column) {
      for (int64_t v = 0; v < Vectors; ++v) tile[column][v] = load(panel.column(column) + output + v * kLanes);
    }
    float* sums = panel.sums + output;
    for (int64_t token = 0; token < panel.tokens; ++token, sums += panel.sum_stride) {
      Vector own[Vectors];
      for (int64_t v = 0; v < Vectors; ++v) own[v] = load(sums + v * kLanes);
      OPSMITH_UNROLL_TILE
      for (int column = 0; column < Columns; ++column) {
        const Vector input = splat(inputs[token][column]);
        for (int v = 0; v < Vectors; ++v) own[v] = multiply_add(tile[column][v], input, own[v]);
      }
      for (int64_t v = 0; v < Vectors; ++v) store(sums + v * kLanes, own[v]);
    }
  }
  return output;
}

// Panels are passed as copies, so that the compiler knows that storing sums leaves them alone.
template <int Columns, class Element>
void add_panel(const Panel<Element> panel) {
  int64_t output = 0;
  if constexpr (Columns > 1) {
    output = panel.tokens == 1           ? add_panel_gemv<Columns, 1>(panel)
             : panel.tokens == 2         ? add_panel_gemv<Columns, 2>(panel)
             : panel.tokens == kTileSide ? add_panel_gemv<Columns, kTileSide>(panel)
                                         : add_panel_gemm<Columns, kTileSide>(panel, 0);
  }
  for (output = add_panel_gemm<Columns, 1>(panel, output); output < panel.outputs; ++output) {
    for (int column = 0; column < Columns; ++column) {
      const float weight = widen(panel.column(column)[output]);
      for (int64_t token = 0; token < panel.tokens; ++token)
        panel.sums[token * panel.sum_stride + output] += weight * panel.input(token, column);
    }
  }
}

template <class Element>
void multiply_split_typed(const PartialProduct& job, int64_t split, int64_t begin, int64_t end) {
  constexpr int64_t kBlockUnit = int64_t{2} * kTileSide * kLanes;
  const Linear& linear = job.product.linear;
  const int64_t tokens = job.product.tokens;
  const int64_t first_column = split * job.split_columns;
  const int64_t columns = smaller(job.split_columns, linear.columns - first_column);
  const int64_t panels = columns / kPanelColumns;
  const int64_t blocks = ceil_div(end - begin, kBlockSums / tokens);
  const int64_t block_outputs = ceil_div(end - begin, blocks * kBlockUnit) * kBlockUnit;
  for (int64_t first = begin; first < end; first += block_outputs) {
    const int64_t outputs = smaller(block_outputs, end - first);
    for (int64_t token = 0; token < tokens; ++token) {
      memset(job.sums_of(split, token) + first, 0,
             static_cast<size_t>(ceil_div<int64_t>(outputs, kLanes)) * sizeof(Vector));
    }
    const auto panel_at = [&](int64_t column) {
      return Panel<Element>{linear.weight.as<Element>() + column * linear.rows + first,
                            job.product.x + column,
                            job.sums_of(split, 0) + first,
                            outputs,
                            tokens,
                            panels,
                            linear.rows,
                            linear.columns,
                            job.padded_rows};
    };
    for (int64_t index = 0; index < panels; ++index) add_panel<kPanelColumns>(panel_at(first_column + index));
    for (int64_t rest = panels * kPanelColumns; rest < columns; ++rest) add_panel<1>(panel_at(first_column + rest));
  }
}

inline void multiply_split(const PartialProduct& job, int64_t split, int64_t begin, int64_t end) {
  with_element(job.product.linear.weight.type,
               [&](auto element) { multiply_split_typed<decltype(element)>(job, split, begin, end); });
}

// The partial sums lie in other cores' caches, so they are all asked for before the first is needed, and only read.
inline void reduce_splits(const PartialProduct& job, int64_t begin, int64_t end) {
  constexpr int64_t kGathered = 8 * kStripTiles;
  for (int64_t token = 0; token < job.product.tokens; ++token) {
    for (int64_t first = begin; first < end; first += kGathered) {
      const int64_t count = smaller(kGathered, end - first);
      float sums[kGathered] = {};
      for (int64_t split = 0; split < job.splits; ++split) prefetch_all(job.sums_of(split, token) + first, count);
      for (int64_t split = 0; split < job.splits; ++split) {
        const float* partial = job.sums_of(split, token) + first;
        for (int64_t row = 0; row < count; row += kLanes) store(sums + row, add(load(sums + row), load(partial + row)));
      }
      for (int64_t row = 0; row < count; row += kStripTiles)
        finish(job.product, token, first + row, smaller(kStripTiles, count - row), sums + row);
    }
  }
}

}  // namespace opsmith::OPSMITH_ISA
