// The portable kernel's ways along K. Each ends with the tile's sums staged over the ring.
//
// The weights are mma.sync's A operand, so that they can be decoded in registers, and the tokens its B operand.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/stage_loader.cuh"

namespace opsmith::inference::gemm::portable {

// What all the warps of a block know.
struct Block {
  const Problem& problem;
  const Tiling& tiling;
  char* shared;
  TileIndex tile;
  int warp = warp_index();
  KRange k_tiles{problem.shape, tiling, static_cast<int>(blockIdx.y)};
  Panel loaded_panel{problem.job.matrices, tile, warp / (kWarps / 2)};

  __device__ __forceinline__ const Linear& linear() const { return problem.job.matrices.parts[0]; }
  __device__ __forceinline__ TileConstants& constants() const { return *reinterpret_cast<TileConstants*>(shared); }
  __device__ __forceinline__ char* ring() const { return shared + kConstantBytes; }
};

// The ring of k-tiles. `shape` and `tokens` are the block's, but as constants wherever the caller knows them.
template <int MaxTokens, bool IsScaled>
class Ring {
 public:
  // Starts the first loads, of which the weights' overlap the kernel before, and waits for a k-tile.
  __device__ __forceinline__ Ring(const Block& block, const Shape& shape, bool column_major, int tokens)
      : block_(block),
        panel_bytes_(shape.weight_panel_bytes()),
        words_(shape.stage_bytes(tokens)),
        stage_bytes_(stage_bytes(shape, tokens)),
        weights_(block.loaded_panel.linear(block.problem), shape.weight_bits, column_major,
                 block.loaded_panel.first_row, block.k_tiles, words_),
        inputs_(block.problem, block.tile, tokens, block.k_tiles, 2 * panel_bytes_, tokens * kLineBytes) {
    const int ahead = kHasAsyncCopy ? block.tiling.stages - 1 : 1;
#pragma unroll 1
    for (int index = 0; index < ahead; ++index, free_ += stage_bytes_) load(weights_);
    wait_for_earlier_kernels();
    free_ = 0;
#pragma unroll 1
    for (int index = 0; index < ahead; ++index, free_ += stage_bytes_) {
      load(inputs_);
      commit_copies();
    }
    wait();
  }

  __device__ __forceinline__ const char* panel(int row) const { return stage() + row / kPanelRows * panel_bytes_; }
  __device__ __forceinline__ const char* inputs(int token) const {
    return stage() + 2 * panel_bytes_ + token * kLineBytes;
  }

  __device__ __forceinline__ GroupWords words(int row) const {
    const auto* words = reinterpret_cast<const uint2*>(stage() + words_) + row + lane_index() / 4;
    const uint2 upper = words[0];
    const uint2 lower = words[8];
    return {{{upper.x, upper.y}, {lower.x, lower.y}}};
  }

  // For each k-tile: open(), load(), next(). The loads are of a later k-tile.
  __device__ __forceinline__ void open() {
    if constexpr (kHasAsyncCopy) return;
    weights_.finish(block_.ring());
    inputs_.finish(block_.ring());
    __syncthreads();
  }

  __device__ __forceinline__ void load() {
    load(weights_);
    load(inputs_);
    commit_copies();
  }

  __device__ __forceinline__ void next() {
    if constexpr (kHasAsyncCopy) {
      free_ = used_;
      used_ = used_ + stage_bytes_ == block_.tiling.stages * stage_bytes_ ? 0 : used_ + stage_bytes_;
    }
    wait();
  }

  // Until the sums may be staged.
  __device__ __forceinline__ static void close() {
    wait_for_copies();
    __syncthreads();
  }

 private:
  __device__ __forceinline__ const char* stage() const { return block_.ring() + used_; }

  template <class Loader>
  __device__ __forceinline__ void load(Loader& loader) {
    loader.start(block_.ring() + free_);
    if constexpr (kHasAsyncCopy) loader.finish(block_.ring() + free_);
  }

  __device__ __forceinline__ void wait() const {
    static_assert(kMaxStages == 4);
    const int stages = block_.tiling.stages;
    stages == 2 ? wait_for_groups<0>() : stages == 3 ? wait_for_groups<1>() : wait_for_groups<2>();
    __syncthreads();
  }

  const Block& block_;
  int panel_bytes_;
  int words_;  // this and the following are bytes in the ring
  int stage_bytes_;
  int used_ = 0;
  int free_ = 0;
  WeightLoader<IsScaled> weights_;
  InputLoader<MaxTokens, IsScaled> inputs_;
};

// 16 tokens by 16 columns.
__device__ __forceinline__ uint4 load_tokens(const char* inputs, int token, int step) {
  const int lane = lane_index();
  return load_matrices<false>(inputs + token * kLineBytes +
                              (swizzled(lane / 16 * 8 + lane % 8, 2 * (lane & 8)) ^ step * 32));
}

enum class Weights { kRowMajor, kColumnMajor, kInt4 };

// The common weights, in a loop with no branch. A warp's part of the tile is nearly square, which needs the fewest
// reads of shared memory; or for codes flatter, so that fewer warps decode the same rows:
//
//     tokens     32        64        128       256
//     16-bit               32 x 32   32 x 64   64 x 64
//     int4       16 x 32   16 x 64   32 x 64   32 x 128
//
// The operands of a k-tile's last MMAs wait in registers until after the barrier, where they hide the latency of the
// next one's first loads.
template <class Operand, Weights Stored, int Tokens>
__device__ __forceinline__ void multiply_pipelined(const Block& block) {
  constexpr int kBlocks = Stored == Weights::kInt4 ? (Tokens > 64 ? 2 : 1) : Tokens > 128 ? 4 : 2;  // of 16 rows
  constexpr int kWarpsDown = kTileRows / (16 * kBlocks);
  constexpr int kWarpTokens = Tokens * kWarpsDown / kWarps;
  const int row = block.warp % kWarpsDown * 16 * kBlocks;
  const int token = block.warp / kWarpsDown * kWarpTokens;
  const Shape shape{.weight_bits = Stored == Weights::kInt4 ? 4 : 16, .input_parts = 1};
  Ring<Tokens, false> ring(block, shape, Stored == Weights::kColumnMajor, Tokens);

  struct Operands {
    uint4 weights[kBlocks];
    uint4 tokens[kWarpTokens / 16];
  };
  float4 sums[kBlocks][kWarpTokens / 8] = {};
  const auto multiply = [&](const Operands& operands) {
    unrolled<kWarpTokens / 16>([&](int at) {
      const uint4& tokens = operands.tokens[at];
      unrolled<kBlocks>([&](int rows) {
        multiply_add<Operand>(sums[rows][2 * at], operands.weights[rows], tokens.x, tokens.y);
        multiply_add<Operand>(sums[rows][2 * at + 1], operands.weights[rows], tokens.z, tokens.w);
      });
    });
  };

  Operands held = {};
  int left = block.k_tiles.count;
#pragma unroll 1
  do {
    ring.open();
    WeightFragment decoded[kBlocks];
    unrolled<kKSteps>([&](int step) {
      Operands next;
      unrolled<kBlocks>([&](int rows) {
        const int own = row % kPanelRows + 16 * rows;
        if constexpr (Stored == Weights::kInt4) {
          if (step % 2 == 0) {
            decode_half<Coding::kInt4, Operand>(decoded[rows], ring.panel(row), own, step / 2,
                                                ring.words(row + 16 * rows), block.linear().zero_point_mask());
          }
          next.weights[rows] = decoded[rows][step];
        } else {
          next.weights[rows] = load_weights(ring.panel(row), own, step, Stored == Weights::kColumnMajor);
        }
      });
      unrolled<kWarpTokens / 16>([&](int at) { next.tokens[at] = load_tokens(ring.inputs(token), 16 * at, step); });
      if (step == 0) ring.load();
      multiply(held);
      held = next;
    });
    ring.next();
  } while (--left > 0);
  multiply(held);

  ring.close();
  unrolled<kBlocks * kWarpTokens / 8>([&](int at) {
    stage_sums<Operand>(block.ring(), token + at / kBlocks * 8, row + at % kBlocks * 16,
                        sums[at % kBlocks][at / kBlocks]);
  });
}

// For weights that take long to decode, a warp has 16 rows. It decodes their k-tile, and then goes through the tile's
// tokens in steps of 64.
template <int MaxTokens>
class SteppedSums {
 public:
  using Step = float4[kTokenStep / 8];

  __device__ __forceinline__ explicit SteppedSums(const Block& block)
      : block_(block), tokens_(ceil_div(block.tile.tokens, kTokenStep) * kTokenStep) {}

  __device__ __forceinline__ int tokens() const { return tokens_; }

  // Calls body(a step's sums, its first token).
  template <class Body>
  __device__ __forceinline__ void for_each_step(Body body) {
#pragma unroll
    for (int token = 0; token < MaxTokens; token += kTokenStep) {
      if (token > 0 && token >= tokens_) break;
      body(sums_[token / kTokenStep], token);
    }
  }

  template <class Operand>
  __device__ __forceinline__ static void add_products(Step& sums, const WeightFragment& weights, const char* inputs) {
    unrolled<kKSteps * kTokenStep / 16>([&](int index) {
      const int step = index / (kTokenStep / 16);
      const int at = index % (kTokenStep / 16);
      const uint4 tokens = load_tokens(inputs, 16 * at, step);
      multiply_add<Operand>(sums[2 * at], weights[step], tokens.x, tokens.y);
      multiply_add<Operand>(sums[2 * at + 1], weights[step], tokens.z, tokens.w);
    });
  }

  template <class Element>
  __device__ __forceinline__ void stage() {
    for_each_step([&](const Step& sums, int token) {
      unrolled<kTokenStep / 8>(
          [&](int at) { stage_sums<Element>(block_.ring(), token + 8 * at, 16 * block_.warp, sums[at]); });
    });
  }

 private:
  const Block& block_;
  int tokens_;
  Step sums_[MaxTokens / kTokenStep] = {};
};

template <class Operand>
__device__ __forceinline__ void multiply_wide_codes(const Block& block) {
  constexpr int kMaxTokens = widest_tile(kHasAsyncCopy, true);
  SteppedSums<kMaxTokens> sums(block);
  const int row = 16 * block.warp;
  Ring<kMaxTokens, false> ring(block, {.weight_bits = block.problem.shape.weight_bits, .input_parts = 1}, false,
                               sums.tokens());
  int left = block.k_tiles.count;
#pragma unroll 1
  do {
    ring.open();
    ring.load();
    WeightFragment weights;
    decode_wide_codes<Operand>(weights, block.linear(), ring.panel(row), row % kPanelRows, ring.words(row));
    sums.for_each_step(
        [&](auto& step, int token) { sums.template add_products<Operand>(step, weights, ring.inputs(token)); });
    ring.next();
  } while (--left > 0);
  ring.close();
  sums.template stage<Operand>();
}

// A k-tile's products are summed apart, the small terms first, and then scaled. That also keeps the tensor cores'
// truncation from growing with the length of a row.
__device__ __forceinline__ void multiply_scaled(const Block& block) {
  const Shape& shape = block.problem.shape;
  using Sums = SteppedSums<kMaxScaledTokens>;
  Sums sums(block);
  const int row = 16 * block.warp;
  Ring<kMaxScaledTokens, true> ring(block, shape, block.linear().column_major, sums.tokens());
  int left = block.k_tiles.count;
#pragma unroll 1
  do {
    ring.open();
    ring.load();
#pragma unroll 1
    for (int pass = 0; pass < ScaledWeights::passes(block.linear()); ++pass) {
      ScaledWeights weights;
      if (shape.coded()) {
        weights.from_codes(block.linear(), ring.panel(row), row % kPanelRows, ring.words(row), pass);
      } else {
        weights.from_floats(block.linear(), ring.panel(row), row % kPanelRows);
      }
      sums.for_each_step([&](Sums::Step& step, int token) {
        Sums::Step products = {};
        if (shape.weight_bits == 32) Sums::add_products<Float16>(products, weights.remainder, ring.inputs(token));
        if (shape.input_parts == 2)
          Sums::add_products<Float16>(products, weights.leading, ring.inputs(sums.tokens() + token));
        Sums::add_products<Float16>(products, weights.leading, ring.inputs(token));
        unrolled<kTokenStep / 8>([&](int at) {
          const auto [upper, lower] = weights.scales;
          const float4& product = products[at];
          float4& sum = step[at];
          sum = {sum.x + product.x * upper, sum.y + product.y * upper, sum.z + product.z * lower,
                 sum.w + product.w * lower};
        });
      });
    }
    ring.next();
  } while (--left > 0);
  ring.close();
  kHasAsyncCopy || shape.input_parts == 2 ? sums.stage<float>() : sums.stage<Bfloat16>();
}

}  // namespace opsmith::inference::gemm::portable
