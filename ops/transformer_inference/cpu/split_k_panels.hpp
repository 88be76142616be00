// GEMV and small GEMM for column-major weights, on one thread. For kernels.cpp only.
//
// The product is a series of AXPYs, sums[token] += x[token][column] * weights[column]. They are taken a panel of
// columns at a time, so that a sum is loaded and stored once for several. A panel has one column from each part of the
// split, which makes memory a few long streams, as hardware prefetchers want it:
//
//     columns ->  | 0 1 2 ...   | 0 1 2 ...   | 0 1 2 ...   | 0 1 2 ...   |    the panel that takes each
#pragma once

#include "cpu/epilogue.hpp"
#include "cpu/kernels.hpp"

namespace opsmith::OPSMITH_ISA {

inline constexpr int kPanelColumns = kRegisters / 4;
// Three quarters of the registers hold a panel's inputs for this many tokens, or this many vectors of its weights.
inline constexpr int kTileSide = 3;

// Some outputs, and one split of the columns. It is passed as a copy, so that the compiler knows that storing sums
// leaves it alone.
template <class Element>
struct ColumnBlock {
  const Element* weights;
  int64_t column_stride;
  const float* x;
  int64_t x_stride;
  float* sums;
  int64_t sum_stride;
  int64_t tokens;
  int64_t columns;
  int64_t outputs;
};

template <class Element>
class Panel {
 public:
  static constexpr int64_t kLine = kCacheLine / sizeof(Element);

  // The first of a block's panels, whose columns lie `spacing` apart.
  Panel(const ColumnBlock<Element>& block, int64_t spacing)
      : weights_(block.weights),
        column_stride_(block.column_stride),
        stream_stride_(spacing * block.column_stride),
        turn_(block.outputs - kAhead % block.outputs),
        before_turn_(kAhead / block.outputs * block.column_stride + kAhead % block.outputs),
        after_turn_(before_turn_ + block.column_stride - block.outputs) {}

  OPSMITH_INLINE const Element* column(int index) const { return weights_ + index * stream_stride_; }
  OPSMITH_INLINE void advance() { weights_ += column_stride_; }

  // One line of each stream, a fixed distance on through the block. Past a column's end that is in a later panel.
  OPSMITH_INLINE void prefetch_ahead(int64_t output) const {
    const int64_t ahead = output + (output < turn_ ? before_turn_ : after_turn_);
    for (int index = 0; index < kPanelColumns; ++index) prefetch(column(index) + ahead);
  }

 private:
  static constexpr int64_t kAhead = 16 * kLine;

  const Element* weights_;
  int64_t column_stride_;
  int64_t stream_stride_;
  int64_t turn_;
  int64_t before_turn_;
  int64_t after_turn_;
};

// Adds one column to the outputs from `output` on. For what whole panels and vectors leave over.
template <class Element>
OPSMITH_OUT_OF_LINE void add_column(const ColumnBlock<Element> block, int64_t column, int64_t output) {
  const Element* weights = block.weights + column * block.column_stride;
  for (int64_t token = 0; token < block.tokens; ++token) {
    const float input = block.x[token * block.x_stride + column];
    float* sums = block.sums + token * block.sum_stride;
    int64_t at = output;
    for (; at + kLanes <= block.outputs; at += kLanes)
      store(sums + at, multiply_add(load(weights + at), splat(input), load(sums + at)));
    for (; at < block.outputs; ++at) sums[at] += widen_at(weights + at) * input;
  }
}

// For few tokens: a panel's inputs stay in registers while its weights pass.
template <int Tokens, class Element>
void gemv_panels(const ColumnBlock<Element> block, int64_t panels) {
  constexpr int64_t kLine = Panel<Element>::kLine;
  const int64_t covered = block.outputs / kLanes * kLanes;
  Panel<Element> panel(block, panels);
  for (int64_t first = 0; first < panels; ++first, panel.advance()) {
    Vector inputs[Tokens][kPanelColumns];
    for (int token = 0; token < Tokens; ++token) {
      for (int index = 0; index < kPanelColumns; ++index)
        inputs[token][index] = splat(block.x[token * block.x_stride + first + index * panels]);
    }
    const auto add_vector = [&](int64_t output) {
      Vector sums[Tokens];
      for (int token = 0; token < Tokens; ++token) sums[token] = load(block.sums + token * block.sum_stride + output);
      OPSMITH_UNROLL_TILE
      for (int index = 0; index < kPanelColumns; ++index) {
        const Vector weight = load(panel.column(index) + output);
        for (int token = 0; token < Tokens; ++token)
          sums[token] = multiply_add(weight, inputs[token][index], sums[token]);
      }
      for (int token = 0; token < Tokens; ++token) store(block.sums + token * block.sum_stride + output, sums[token]);
    };
    int64_t output = 0;
    for (; output + kLine <= covered; output += kLine) {
      panel.prefetch_ahead(output);
      OPSMITH_UNROLL
      for (int64_t offset = 0; offset < kLine; offset += kLanes) add_vector(output + offset);
    }
    if (output < covered) panel.prefetch_ahead(output);
    for (; output < covered; output += kLanes) add_vector(output);
  }
}

// Inputs are copied for this many panels at once. Rows of x may lie a power of two apart, and would then compete for
// one set of the cache.
inline constexpr int64_t kStagedPanels = 8;
using StagedInputs = float[inference::kMaxPartialTokens][kPanelColumns][kStagedPanels];

template <class Element>
OPSMITH_INLINE void stage_inputs(const ColumnBlock<Element>& block, int64_t first, int64_t panels,
                                 StagedInputs& inputs) {
  for (int64_t token = 0; token < block.tokens; ++token) {
    for (int index = 0; index < kPanelColumns; ++index) {
      const float* x = block.x + token * block.x_stride + first + index * panels;
      if (first + kStagedPanels <= panels) {
        memcpy(inputs[token][index], x, sizeof inputs[token][index]);
      } else {
        memcpy(inputs[token][index], x, static_cast<size_t>(panels - first) * sizeof(float));
      }
    }
  }
}

// Adds `Vectors` vectors of a panel's outputs. Its weights are widened once, and stay in registers while the tokens
// pass.
template <int Vectors, class Element>
OPSMITH_INLINE void add_tile(const ColumnBlock<Element>& block, const Panel<Element>& panel, int64_t output,
                             const StagedInputs& inputs, int64_t staged) {
  Vector tile[kPanelColumns][Vectors];
  OPSMITH_UNROLL_TILE
  for (int index = 0; index < kPanelColumns; ++index) {
    for (int64_t v = 0; v < Vectors; ++v) tile[index][v] = load(panel.column(index) + output + v * kLanes);
  }
  float* place = block.sums + output;
  for (int64_t token = 0; token < block.tokens; ++token, place += block.sum_stride) {
    Vector sums[Vectors];
    for (int64_t v = 0; v < Vectors; ++v) sums[v] = load(place + v * kLanes);
    OPSMITH_UNROLL_TILE
    for (int index = 0; index < kPanelColumns; ++index) {
      const Vector input = splat(inputs[token][index][staged]);
      for (int v = 0; v < Vectors; ++v) sums[v] = multiply_add(tile[index][v], input, sums[v]);
    }
    for (int64_t v = 0; v < Vectors; ++v) store(place + v * kLanes, sums[v]);
  }
}

// For more tokens than the registers hold inputs of.
template <class Element>
void gemm_panels(const ColumnBlock<Element> block, int64_t panels) {
  constexpr int64_t kTileOutputs = int64_t{kTileSide} * kLanes;
  alignas(kCacheLine) StagedInputs inputs;
  Panel<Element> panel(block, panels);
  for (int64_t first = 0; first < panels; ++first, panel.advance()) {
    const int64_t staged = first % kStagedPanels;
    if (staged == 0) stage_inputs(block, first, panels, inputs);
    int64_t output = 0;
    int64_t prefetched = 0;
    const auto prefetch_to = [&](int64_t end) {
      for (; prefetched < end; prefetched += Panel<Element>::kLine) panel.prefetch_ahead(prefetched);
    };
    for (; output + kTileOutputs <= block.outputs; output += kTileOutputs) {
      prefetch_to(output + kTileOutputs);
      add_tile<kTileSide>(block, panel, output, inputs, staged);
    }
    prefetch_to(block.outputs);
    for (; output + kLanes <= block.outputs; output += kLanes) add_tile<1>(block, panel, output, inputs, staged);
  }
}

// Every output adds its terms in one order, whichever loop takes it.
template <class Element>
void add_block(const ColumnBlock<Element> block) {
  const int64_t panels = block.columns / kPanelColumns;
  const auto add_panels = block.tokens == 1           ? &gemv_panels<1, Element>
                          : block.tokens == 2         ? &gemv_panels<2, Element>
                          : block.tokens == kTileSide ? &gemv_panels<kTileSide, Element>
                                                      : &gemm_panels<Element>;
  add_panels(block, panels);
  const int64_t covered = block.outputs / kLanes * kLanes;
  for (int64_t first = 0; covered < block.outputs && first < panels; ++first) {
    for (int index = 0; index < kPanelColumns; ++index) add_column(block, first + index * panels, covered);
  }
  for (int64_t column = panels * kPanelColumns; column < block.columns; ++column) add_column(block, column, 0);
}

}  // namespace opsmith::OPSMITH_ISA
