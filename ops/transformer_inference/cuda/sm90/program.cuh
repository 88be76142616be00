// What the persistent kernel is told. It travels as arguments, which hold 4 KB, so layers share their shapes. It stays
// the same from one token to the next: the batches, which do not, lie in device memory.
#pragma once

#include "cuda/attention/split_kv.cuh"
#include "cuda/weight_codec.cuh"

namespace opsmith::inference::sm90 {

// A block has warps that multiply and attend, then those that finish each product, then one that fetches weights.
inline constexpr int kWarps = kDecodeThreads / kWarpSize;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kFinishingThreads = 3 * kWarpSize;
inline constexpr int kBlockThreads = kThreads + kFinishingThreads + kWarpSize;

struct Thread {
  int warp;
  int lane;

  // The compiler cannot see through it. Otherwise it would keep all that any phase derives from threadIdx in registers
  // throughout, and spill the rest.
  __device__ __forceinline__ static unsigned fresh_index() {
    return __shfl_sync(kAllLanes, threadIdx.x, threadIdx.x) % 1024;
  }

  // Through this shuffle, it learns that `warp` is the same for all lanes.
  __device__ __forceinline__ Thread() {
    const unsigned index = fresh_index();
    warp = __shfl_sync(kAllLanes, index, 0) / kWarpSize;
    lane = index % kWarpSize;
  }
};

// A layer's products, in order.
enum Phase : int { kQkv, kOutput, kUp, kDown, kPhases };
inline constexpr int kLayerMatrices = 7;
OPSMITH_INLINE constexpr int first_matrix(int phase) { return phase == kQkv ? 0 : phase == kDown ? 6 : phase + 2; }
OPSMITH_INLINE constexpr bool has_norm(int phase) { return phase == kQkv || phase == kUp; }

// Weights come a stage at a time: a piece of each row of a band of rows. Every warp takes its own slices of it.
inline constexpr int kBandRows = 8;
inline constexpr int kStageRowBytes = 2048;
OPSMITH_INLINE constexpr int stage_slices(int bits) {
  return kStageRowBytes * 8 / (bits * kSliceColumns * kWarps) * kWarps;
}

// A warp takes in up to this many slices at a time. A LayerNorm must see its whole row at once.
inline constexpr int kReceivedSlices = 4;
inline constexpr int kWidestLayerNorm = kReceivedSlices * kWarps * kSliceColumns;

// Of the workspace, in floats.
struct Place {
  int first;  // for the stack's first layer
  int stride;
};

struct PhaseShape {
  int columns;
  int slices;
  int rows[2];  // of the first two matrices
  int outputs;
  int block_outputs;  // a multiple of kBandRows
  int band_stages;
  bool gated;
  float epsilon;
  Place input;
  Place output;

  __device__ __forceinline__ int first_output() const { return blockIdx.x * block_outputs; }
  __device__ __forceinline__ int own_outputs() const { return max(0, min(block_outputs, outputs - first_output())); }
  // The gate's bands come before the other matrix's.
  OPSMITH_INLINE int bands_of(int some_outputs) const { return some_outputs / kBandRows << (gated ? 1 : 0); }
  __device__ __forceinline__ int own_bands() const { return bands_of(own_outputs()); }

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
  int batch;
  int cache_layer;
};

struct Program {
  static constexpr int kMaxLayers = 16;

  Layer layers[kMaxLayers];
  int layer_count;
  int first_layer;
  PhaseShape shapes[kPhases];
  Coding coding;
  Type weight_type = Type::kFloat16;
  Type small_type = Type::kFloat16;  // of norms and biases
  int bits;
  int stage_slices;
  Activation activation;

  Heads heads;
  float head_epsilons[2];
  DecodePlan plan;
  int attending_blocks;
  const Batch* batches;
  const float* rope;

  float* workspace;
  Place records;

  int stages;  // that the ring holds
  int stage_bytes;
  int in_flight;  // stages, at most
  int sum_rows;   // the most rows that a block has in a phase

  __device__ __forceinline__ float* at(Place place, int layer) const {
    return workspace + (place.first + (first_layer + layer) * place.stride);
  }

  __device__ __forceinline__ Norm norm(int layer, int phase) const {
    if (!has_norm(phase)) return {};
    const auto& [weight, bias] = layers[layer].norms[phase / 2];
    return {{weight, small_type}, {bias, small_type}, shapes[phase].columns, shapes[phase].epsilon};
  }

  OPSMITH_INLINE int band_scale_bytes(int slices) const {
    return coding == Coding::kFloats ? 0 : kBandRows * slices * static_cast<int>(sizeof(float));
  }

  __device__ __forceinline__ Team own_team() const {
    return Team::numbered(blockIdx.x / plan.splits, blockIdx.x % plan.splits, heads, plan);
  }

  __device__ __forceinline__ Attention attention(int layer) const {
    const Layer& own = layers[layer];
    const auto head_norm = [&](int which) {
      return Norm{{own.head_norms[which], small_type}, {}, heads.size, head_epsilons[which]};
    };
    return {at(shapes[kQkv].output, layer),
            {at(shapes[kOutput].input, layer)},
            rope,
            own.batch,
            own.cache_layer,
            1,
            heads,
            {head_norm(0), head_norm(1), own.scale, own.window}};
  }
};

static_assert(sizeof(Program) <= 4096);

}  // namespace opsmith::inference::sm90
