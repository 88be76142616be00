// What the persistent kernel is told. It all travels as arguments, which hold 4 KB, so layers share their shapes.
#pragma once

#include "cuda/key_scan.cuh"
#include "cuda/slices.cuh"

namespace opsmith::inference::persistent {

inline constexpr int kWarps = kAttentionWarps;  // that compute; one more fetches
inline constexpr int kThreads = kWarps * kWarpSize;

// A layer's products, in order.
enum Phase : int { kQkv, kOutput, kUp, kDown, kPhases };
inline constexpr int kLayerMatrices = 7;
OPSMITH_INLINE constexpr int first_matrix(int phase) { return phase == kQkv ? 0 : phase == kDown ? 6 : phase + 2; }
OPSMITH_INLINE constexpr bool has_norm(int phase) { return phase == kQkv || phase == kUp; }

// Weights come a stage at a time: a piece of each row of a band of rows. Every warp takes its own slices of it.
inline constexpr int kBandRows = 8;
inline constexpr int kStageRowBytes = 2048;
OPSMITH_INLINE constexpr int stage_slices(int bits) { return kStageRowBytes * 8 / (bits * kSliceColumns * kWarps) * kWarps; }

struct PhaseShape {
  int columns;
  int slices;
  int rows[2];  // of the first two matrices
  int outputs;
  int block_outputs;  // a multiple of kBandRows, and no more than kThreads
  int band_stages;
  bool gated;
  float epsilon;
  int input;  // offsets into a layer's exchange, for what is not a residual
  int output;

  __device__ __forceinline__ int first_output() const { return blockIdx.x * block_outputs; }
  __device__ __forceinline__ int own_outputs() const { return max(0, min(block_outputs, outputs - first_output())); }
  // The gate's bands come before the other matrix's.
  __device__ __forceinline__ int own_bands() const { return own_outputs() / kBandRows << (gated ? 1 : 0); }

  struct Row {
    int part;
    int index;
  };

  // Where the block's row number `row` lies.
  __device__ __forceinline__ Row own_row(int row) const {
    const int output = first_output() + row;
    if (gated) return row < own_outputs() ? Row{0, output} : Row{1, output - own_outputs()};
    if (output < rows[0]) return {0, output};
    return output < rows[0] + rows[1] ? Row{1, output - rows[0]} : Row{2, output - rows[0] - rows[1]};
  }
};

struct Layer {
  char* weights[kLayerMatrices];
  const float* scales[kLayerMatrices];
  void* biases[kLayerMatrices];
  void* norms[2][2];  // attention's and the MLP's weights and biases
  void* head_norms[2];
  float scale;
  int window;
};

struct Program {
  static constexpr int kMostLayers = 16;

  Layer layers[kMostLayers];
  int layer_count;
  int first_layer;
  PhaseShape shapes[kPhases];
  Coding coding;
  Type weight_type;
  Type small_type;  // of norms and biases
  int bits;
  Activation activation;

  Heads heads;
  float head_epsilons[2];
  History history;
  AttentionPlan plan;
  int shares;  // of attention, in all
  const float* turns;

  float* residuals;  // the first layer's input, and then each one's output
  float* exchange;   // the first layer's
  int layer_floats;
  int records;  // offset into a layer's exchange

  int stages;  // that the ring holds
  int sum_rows;  // the most rows that a block has in a phase

  __device__ __forceinline__ float* residual(int layer) const { return residuals + layer * shapes[kQkv].columns; }
  __device__ __forceinline__ float* exchanged(int layer, int offset) const { return exchange + int64_t{layer} * layer_floats + offset; }

  __device__ __forceinline__ Norm norm(int layer, int phase) const {
    if (!has_norm(phase)) return {};
    const auto& [weight, bias] = layers[layer].norms[phase / 2];
    return {{weight, small_type}, {bias, small_type}, shapes[phase].columns, shapes[phase].epsilon};
  }

  __device__ __forceinline__ Attention attention(int layer) const {
    const Layer& own = layers[layer];
    const auto head_norm = [&](int which) { return Norm{{own.head_norms[which], small_type}, {}, heads.size, head_epsilons[which]}; };
    return {exchanged(layer, shapes[kQkv].output), exchanged(layer, shapes[kOutput].input), turns, first_layer + layer, 1, 1, heads,
            {head_norm(0), head_norm(1), own.scale, own.window}};
  }
};

static_assert(sizeof(Program) <= 4096);

}  // namespace opsmith::inference::persistent
