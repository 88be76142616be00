// What the resident kernel is told, and what its warps share. A Program travels as arguments, which hold 4 KB, so
// layers share their shapes. It stays the same from one token to the next: the batches, which do not, lie in device
// memory.
#pragma once

#include "common/ptx.cuh"
#include "common/split_barrier.cuh"
#include "cuda/attention/split_kv.cuh"
#include "cuda/resident/tiling.hpp"

namespace opsmith::inference::resident {

inline constexpr int kThreads = kWarps * kWarpSize;  // the consumers
inline constexpr int kBlockThreads = kThreads + kOtherWarps * kWarpSize;
inline constexpr int kLineBytes = 128;
static_assert(kThreads == kDecodeThreads);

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

inline constexpr int kLayerMatrices = 7;
OPSMITH_INLINE constexpr int first_matrix(int phase) { return phase == kQkv ? 0 : phase == kDown ? 6 : phase + 2; }
OPSMITH_INLINE constexpr bool has_norm(int phase) { return phase == kQkv || phase == kUp; }

// A layer's tensors are numbered. First come its vectors: each matrix's bias, the weight and bias of each norm, and the
// weights of the heads' norms. Then come each matrix's weights, and each one's scales.
OPSMITH_INLINE constexpr int norm_vector(int phase) { return kLayerMatrices + phase; }
inline constexpr int kHeadNorms = kLayerMatrices + 4;
inline constexpr int kLayerVectors = kHeadNorms + 2;
inline constexpr int kWeights = kLayerVectors;
inline constexpr int kScales = kWeights + kLayerMatrices;
inline constexpr int kLayerTensors = kScales + kLayerMatrices;

struct PhaseShape : PhaseTiling {
  int columns;
  int rows[Matrices::kMaxParts];
  int outputs;
  int band_shift;  // a block has its outputs >> band_shift bands
  int gated;       // 0 or 1
  bool has_biases;
  bool centres;  // whether the norm is a LayerNorm
  float epsilon;
  float inverse_columns;
  float scale;   // of the outputs, in a phase with no norm
  float* input;  // [tokens][columns], in the exchange
  float* output;

  __device__ __forceinline__ int first_output() const { return blockIdx.x * block_outputs; }
  __device__ __forceinline__ int own_outputs() const { return min(block_outputs, outputs - first_output()); }
  // Not positive for a block past the last row.
  __device__ __forceinline__ int own_bands() const { return own_outputs() >> band_shift; }

  __device__ __forceinline__ float norm_scale(float squares) const {
    return quick::inverse_root(squares * inverse_columns + epsilon);
  }

  struct Row {
    int part;
    int index;
  };

  // With a gate, this is the gate's row.
  __device__ __forceinline__ Row row_of(int own_output) const {
    const int output = first_output() + own_output;
    const int part = (output >= rows[0] ? 1 : 0) + (output >= rows[0] + rows[1] ? 1 : 0);
    return {part, output - (part > 0 ? rows[0] : 0) - (part > 1 ? rows[1] : 0)};
  }
};

struct Layer {
  float scale;
  int window;
  int batch;
  int cache_layer;
};

struct Program {
  static constexpr int kMaxLayers = 32;
  static constexpr int kMaxTensors = 360;

  Layer layers[kMaxLayers];
  // Each layer's `layer_tensors` addresses. A tensor that no layer has takes no room, and its place is negative.
  void* tensors[kMaxTensors];
  int8_t places[kLayerTensors];
  int layer_tensors;
  int layer_count;
  int first_layer;
  int tokens;
  int token_shift;  // 2^token_shift is at least `tokens`
  PhaseShape shapes[kPhases];
  Activation activation;
  Logistic logistic;
  Type operand = Type::kFloat16;  // what the inputs become: floats, or pairs of 16-bit parts for the tensor cores
  int bits;                       // of a weight
  int group_shift;
  uint32_t zero_point_mask;
  uint32_t code_offset;  // that makes an integer code unsigned
  Type vector_type = Type::kFloat16;
  int vector_bytes[kLayerVectors];
  float* stream;  // the first layer's input, [tokens][width]. Each layer's output follows its input

  Heads heads;
  float head_epsilons[2];
  DecodePlan plan;
  int tasks;  // of attention: a token, a team of heads and a split of their keys each
  const Batch* batches;
  const float* rope;
  float* records;

  // As in Tiling.
  Format format;
  int band_rows;
  int piece_columns;
  int stages;
  int stage_bytes;
  int producers;
  // The consumers' and the epilogue's: once a chunk's inputs are there and the sums are clear, and once a pass's sums
  // are complete.
  SplitBarrier barrier;
  int sums;
  int room;
  int ring;
  int ring_bytes;

  __device__ __forceinline__ float* input_of(int layer) const { return stream + layer * tokens * shapes[kQkv].columns; }

  __device__ __forceinline__ void* tensor(int layer, int number) const {
    return places[number] < 0 ? nullptr : tensors[layer * layer_tensors + places[number]];
  }
  __device__ __forceinline__ Floats vector(int layer, int number) const { return {tensor(layer, number), vector_type}; }

  __device__ __forceinline__ Norm norm(int layer, int phase) const {
    if (!has_norm(phase)) return {};
    return {vector(layer, norm_vector(phase)), vector(layer, norm_vector(phase) + 1), shapes[phase].columns,
            shapes[phase].epsilon};
  }

  __device__ __forceinline__ Attention attention(int layer) const {
    const Layer& own = layers[layer];
    const auto head_norm = [&](int which) {
      return Norm{vector(layer, kHeadNorms + which), {}, heads.size, head_epsilons[which]};
    };
    return {shapes[kQkv].output,
            {shapes[kOutput].input},
            rope,
            own.batch,
            own.cache_layer,
            tokens,
            heads,
            {head_norm(0), head_norm(1), own.scale, own.window}};
  }

  // The last blocks have the fewest rows, so they get the first tasks.
  __device__ __forceinline__ int task_number(int own_task) const { return (own_task + 1) * gridDim.x - 1 - blockIdx.x; }
};

static_assert(sizeof(Program) <= 4096);

// A warp's count of inputs, and their sum and sum of squares about a pivot.
struct alignas(16) WarpMoments {
  float pivot;
  float count;
  float sum;
  float squares;
};

// What stays the same for an attention task in every layer.
struct Task {
  Team team;
  int token;
  int positions[Step::kMaxBatches];
};

// The start of a block's shared memory.
struct Control {
  WarpMoments moments[kWarps];  // for a LayerNorm
  float squares[kThreads];      // for an RMSNorm
  Batch batches[Step::kMaxBatches];
  Task tasks[kMaxTasks];
};

static_assert(sizeof(Control) <= kControlBytes);

template <class Item>
__device__ __forceinline__ Item* shared_at(int offset) {
  extern __shared__ __align__(128) char resident_memory[];
  return reinterpret_cast<Item*>(resident_memory + offset);
}

// The inner loops keep addresses, which need no base added to them.
template <class Item>
__device__ __forceinline__ Item& item_at(uint32_t address) {
  return *static_cast<Item*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ Control& control() { return *shared_at<Control>(0); }

}  // namespace opsmith::inference::resident
