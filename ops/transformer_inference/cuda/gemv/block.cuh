// What a GEMV block's producer and consumer warps have in common.
#pragma once

#include "cuda/gemv/problem.cuh"

namespace opsmith::inference::gemv {

struct Header {
  float factors[kMaxLines];  // of each token's sums
  float squares[32];         // of each token's inputs, a part from each warp that converts them
};
static_assert(sizeof(Header) <= kHeaderBytes);

// A block's share of the product. A gated block has the gate's rows in its first half.
struct Block {
  char* room;
  uint32_t ring;    // addresses in shared memory
  uint32_t inputs;  // of the first line
  int part;
  int half_rows;
  int first_row;
  int outputs;
  int first_stage;
  int stages;

  __device__ __forceinline__ Block(const Problem& problem, char* shared) : room(shared) {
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

// All of a block's warps meet here once a stage: its slot is full, and the slot before it is free.
__device__ __forceinline__ void meet_at_stage() { asm volatile("bar.sync 1;" ::: "memory"); }

__device__ __forceinline__ void meet_consumers(const Tiling& tiling) {
  asm volatile("bar.sync 2, %0;" ::"r"(blockDim.x - tiling.producer_threads) : "memory");
}

}  // namespace opsmith::inference::gemv
