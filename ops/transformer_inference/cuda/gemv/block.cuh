// What a GEMV block's producer and consumer warps have in common.
#pragma once

#include "cuda/gemv/problem.cuh"

namespace opsmith::inference::gemv {

struct Header {
  float factors[kMaxLines];  // of each token's sums
  float squares[32];         // of each token's inputs, a part from each warp that converts them
};
static_assert(sizeof(Header) <= kHeaderBytes);

// A block's tokens. In a dense product those are all, and the compiler drops whatever is for experts.
struct Group {
  int tokens;
  bool is_of_expert = false;
  int expert = 0;
  int first_token = 0;
  const ExpertStrides* strides = nullptr;
  RowChoice input_rows{};
};

// From the first expert's weights.
__device__ __forceinline__ int64_t offset_of(int expert, const ExpertStrides& apart) {
  return apart.weight_offsets == nullptr ? expert * apart.weight : apart.weight_offsets[expert];
}

// A block's share of the product. A gated block has the gate's rows in its first half.
struct Block : Group {
  char* room;
  uint32_t ring;    // addresses in shared memory
  uint32_t inputs;  // of the first line
  int part;
  int half_rows;
  int first_row;
  int outputs;
  int first_stage;
  int stages;
  int token_shift;  // of the consumer warps that convert a token

  __device__ __forceinline__ Block(const Problem& problem, const Group& group, char* shared)
      : Group(group), room(shared) {
    const Tiling& tiling = problem.tiling;
    ring = shared_address(shared) + kHeaderBytes;
    // Or the compiler reads the slow special register behind it again and again.
    asm volatile("" : "+r"(ring));
    inputs = ring + tiling.slots * tiling.slot_bytes;
    // Likewise, each role works this out for itself, so that none keeps another's registers.
    auto block = static_cast<int>(blockIdx.x);
    asm volatile("" : "+r"(block));
    part = (block >= problem.parts[1].first_block) + (block >= problem.parts[2].first_block);
    half_rows = tiling.block_rows >> problem.epilogue.gated;
    first_row = (block - problem.parts[part].first_block) * half_rows;
    outputs = min(half_rows, problem.parts[part].rows - first_row);
    first_stage = blockIdx.y * tiling.split_stages;
    stages = min(tiling.split_stages, problem.stages - first_stage);
    token_shift =
        is_of_expert ? 31 - __clz(max(tiling.row_warps * tiling.column_warps / tokens, 1)) : problem.token_shift;
  }

  // The matrix of a half of the block.
  __device__ __forceinline__ Part matrix(const Problem& problem, int half) const {
    Part own = problem.parts[part + half];
    if (!is_of_expert) return own;
    own.weights += offset_of(expert, strides[half]);
    own.scales += expert * strides[half].scales;
    if (own.bias) own.bias.data = own.bias.as<char>() + expert * strides[half].bias;
    return own;
  }

  __device__ __forceinline__ const float* row_of(const Prologue& prologue, int token) const {
    if (!is_of_expert) return prologue.x + token * prologue.columns;
    return prologue.x + int64_t{input_rows.of(first_token + token)} * prologue.columns;
  }

  __device__ __forceinline__ float* warp_sums() const { return reinterpret_cast<float*>(room + kHeaderBytes); }
  __device__ __forceinline__ Header& header() const { return *reinterpret_cast<Header*>(room); }
};

// Leaves a token's factor in the header. Each has `count` parts of `squares`.
__device__ __forceinline__ void set_factor(const Problem& problem, const Block& block, int token, const float* squares,
                                           int count) {
  constexpr int kTogether = 16;
  const bool is_normed = problem.prologue.defers_norm();
  float sum = 0;
#pragma unroll 1
  for (int first = 0; is_normed && first < count; first += kTogether) {
    float parts[kTogether];
#pragma unroll
    for (int index = 0; index < kTogether; ++index)
      parts[index] = first + index < count ? squares[token * count + first + index] : 0.0F;
#pragma unroll
    for (const float part : parts) sum += part;
  }
  block.header().factors[token] = is_normed ? problem.prologue.norm.scale(sum) : 1.0F;
}

// All of a block's warps pass this once a stage: its slot is full, and the slot before it is free. They pass it once
// more before the consumers convert inputs over earlier ones.
__device__ __forceinline__ void sync_ring() { asm volatile("bar.sync 1;" ::: "memory"); }

}  // namespace opsmith::inference::gemv
