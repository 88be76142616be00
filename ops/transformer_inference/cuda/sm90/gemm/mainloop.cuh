// A tile's way along K: the producer's loads, and the consumers' ways of multiplying them.
#pragma once

#include "cuda/gemm/weights.cuh"
#include "cuda/sm90/gemm/pipeline.cuh"
#include "cuda/sm90/gemm/wgmma.cuh"

namespace opsmith::inference::gemm::sm90 {

struct Maps {
  TensorMap weights[Matrices::kMaxParts];
  TensorMap inputs[2];
};

// What a block's producer and consumers all know.
template <int Tokens>
struct Block {
  const Problem& problem;
  const Tiling& tiling;
  char* ring;
  int split = static_cast<int>(blockIdx.x) % tiling.splits;
  KRange k_tiles{problem.shape, split, tiling.splits};

  __device__ __forceinline__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(ring + kRingBytes); }
  __device__ __forceinline__ char* stage(int index) const { return ring + index * problem.shape.stage_bytes(Tokens); }
  __device__ __forceinline__ char* staged() const { return ring + kRingBytes - Tokens * kTileRows * 4; }

  // Calls body(tile, how many this block has done).
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    const Shape& shape = problem.shape;
#pragma unroll 1
    for (int index = blockIdx.x / tiling.splits, done = 0; index < shape.row_tiles * ceil_div(shape.tokens, Tokens);
         index += gridDim.x, ++done)
      body(TileIndex(index, shape.row_tiles, shape.tokens, Tokens), done);
  }
};

template <int Tokens>
__device__ __forceinline__ void produce(const Block<Tokens>& block, const Maps& maps) {
  const Shape& shape = block.problem.shape;
  const Matrices& matrices = block.problem.job.matrices;
  Barriers& barriers = block.barriers();
  Cursor cursor;
  block.for_each_tile([&](const TileIndex& tile, int done) {
    const Panel panels[] = {{matrices, tile.row_tile, 0}, {matrices, tile.row_tile, 1}};
    const auto load_weights = [&](int index, int stage) {
      barriers.full[stage].commit(shape.stage_bytes(Tokens));
      const int column = (block.k_tiles.first + index) * kTileColumns;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool column_major = matrices.parts[0].column_major;
        const int byte = ((column_major ? panels[half].first_row : column) >> 3) * shape.weight_bits;
        const int line = column_major ? column : panels[half].first_row;
        char* to = block.stage(stage) + half * shape.weight_panel_bytes();
        const TensorMap& map = maps.weights[panels[half].part];
        load_box(to, map, byte, line, barriers.full[stage]);
        if (shape.weight_bits == 32) load_box(to + kPanelBytes, map, byte + 128, line, barriers.full[stage]);
      }
    };
    // The first weights load while the kernel before still runs.
    const int early = done == 0 ? min(block.tiling.stages, block.k_tiles.count) : 0;
#pragma unroll 1
    for (int index = 0; index < early; ++index) load_weights(index, index);
    if (done == 0) wait_for_earlier_kernels();

    cursor.stage = 0;
    bool is_drained = done == 0;
#pragma unroll 1
    for (int index = 0; index < block.k_tiles.count; ++index, cursor.advance(block.tiling.stages)) {
      if (!is_drained && (block.stage(cursor.stage + 1) > block.staged() || index + 1 == block.k_tiles.count)) {
        barriers.drained.wait(done - 1);
        is_drained = true;
      }
      if (index >= early) {
        barriers.empty[cursor.stage].wait(cursor.phase() ^ 1);
        load_weights(index, cursor.stage);
      }
      const auto load_inputs = [&](int part) {
        load_box(block.stage(cursor.stage) + 2 * shape.weight_panel_bytes() + part * Tokens * 128, maps.inputs[part],
                 (block.k_tiles.first + index) * 128, tile.first_token, barriers.full[cursor.stage]);
      };
      load_inputs(0);
      if (shape.input_parts == 2) load_inputs(1);
    }
  });
}

// One batch of wgmma is always in flight, so a stage is released a k-tile late.
template <class Operand, bool ColumnMajor, int Tokens>
__device__ __forceinline__ void multiply_in_place(const Block<Tokens>& block, Cursor& cursor, int half,
                                                  float (&sums)[Tokens / 2]) {
  constexpr int kStageBytes = 2 * kPanelBytes + Tokens * 128;
  constexpr int kWeightStep = (ColumnMajor ? 16 * 128 : 32) / 16;
  int previous = 0;
#pragma unroll 1
  for (int index = 0; index < block.k_tiles.count; ++index, cursor.advance(block.tiling.stages)) {
    const uint64_t weights = descriptor_of(block.ring + cursor.stage * kStageBytes + half * kPanelBytes);
    const uint64_t inputs = descriptor_of(block.ring + cursor.stage * kStageBytes + 2 * kPanelBytes);
    block.barriers().full[cursor.stage].wait(cursor.phase());
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKSteps; ++step)
      wgmma<Operand, ColumnMajor>(sums, weights + step * kWeightStep, inputs + step * 2);
    wgmma_commit();
    wgmma_wait<1>();
    if (index > 0) release(block.barriers().empty[previous]);
    previous = cursor.stage;
  }
  wgmma_finish(sums);
  release(block.barriers().empty[previous]);
}

// Calls multiply(weights, the inputs' descriptor, k-tile) for each k-tile. While one warpgroup decodes, the other has
// the tensor cores. Decoding ahead is not safe: ptxas may reuse the registers of weights that wgmma is still reading.
template <class Stored, int InputParts, int Tokens, class Multiply>
__device__ __forceinline__ void for_each_decoded(const Block<Tokens>& block, Cursor& cursor, int warp, int row_tile,
                                                 Multiply multiply) {
  constexpr int kWeightBytes = kPanelBytes / 16 * Stored::kBits;
  constexpr int kStageBytes = 2 * kWeightBytes + InputParts * Tokens * 128;
  const Matrices& matrices = block.problem.job.matrices;
  const Panel panel(matrices, row_tile, warp / 4);
  const int row = warp % 4 * 16;
  GroupScales scales(matrices.parts[panel.part], panel.first_row + row, block.k_tiles.first);
#pragma unroll 1
  for (int index = 0; index < block.k_tiles.count; ++index, cursor.advance(block.tiling.stages)) {
    const char* stage = block.ring + cursor.stage * kStageBytes;
    WeightFragment weights;
    block.barriers().full[cursor.stage].wait(cursor.phase());
    weights.decode<Stored>(stage + warp / 4 * kWeightBytes, row, matrices.parts[0].column_major, scales);
    multiply(weights, descriptor_of(stage + 2 * kWeightBytes), block.k_tiles.first + index);
    release(block.barriers().empty[cursor.stage]);
  }
}

template <bool Adds, int Count>
__device__ __forceinline__ void multiply_k_tile(float (&sums)[Count], const uint4 (&weights)[kKSteps],
                                                uint64_t inputs) {
  wgmma<Adds>(sums, weights[0], inputs);
#pragma unroll
  for (int step = 1; step < kKSteps; ++step) wgmma<true>(sums, weights[step], inputs + step * 2);
}

// Two-part inputs, beside any weights. A k-tile's products are summed apart, the small terms first, so that the tensor
// cores' truncation stays small.
template <class Stored, int Tokens>
__device__ __forceinline__ void multiply_parts(const Block<Tokens>& block, Cursor& cursor, int warp, int row_tile,
                                               float (&sums)[Tokens / 2]) {
  float products[Tokens / 2] = {};
  for_each_decoded<Stored, 2>(block, cursor, warp, row_tile, [&](const WeightFragment& weights, uint64_t inputs, int) {
    wgmma_fence();
    multiply_k_tile<false>(products, weights.leading, inputs + Tokens * 128 / 16);
    if constexpr (Stored::kBits == 32) multiply_k_tile<true>(products, weights.remainder, inputs);
    multiply_k_tile<true>(products, weights.leading, inputs);
    wgmma_commit();
    wgmma_finish(products);
#pragma unroll
    for (int at = 0; at < Tokens / 2; ++at) sums[at] += products[at] * weights.scales[at % 4 / 2];
  });
}

// Rounded inputs, beside codes. The sums are kept in units of the current group's scale, and converted when it changes,
// so one set of registers serves. A scale counts as at least 2^-60 of the row's largest so far, or they could overflow.
template <class Stored, int Tokens>
__device__ __forceinline__ void multiply_codes(const Block<Tokens>& block, Cursor& cursor, int warp, int row_tile,
                                               float (&sums)[Tokens / 2]) {
  float units[2] = {};
  float least[2] = {FLT_MIN, FLT_MIN};
  const auto multiply_sums = [&](const float (&factors)[2]) {
#pragma unroll
    for (int at = 0; at < Tokens / 2; ++at) sums[at] *= factors[at % 4 / 2];
  };
  for_each_decoded<Stored, 1>(
      block, cursor, warp, row_tile, [&](const WeightFragment& weights, uint64_t inputs, int k_tile) {
        if (k_tile % (kGroupColumns / kTileColumns) == 0 || k_tile == block.k_tiles.first) {
          float ratios[2];
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const float unit = fabsf(weights.scales[half]) < least[half] ? least[half] : weights.scales[half];
            ratios[half] = quick::divide(units[half], unit);
            units[half] = unit;
            least[half] = fmaxf(least[half], fabsf(unit) * 0x1p-60F);
          }
          multiply_sums(ratios);
        }
        wgmma_fence();
        multiply_k_tile<true>(sums, weights.leading, inputs);
        wgmma_commit();
        wgmma_finish(sums);
      });
  multiply_sums(units);
}

// Whichever suits the weights.
template <bool Decodes, int Tokens>
__device__ __forceinline__ void multiply(const Block<Tokens>& block, Cursor& cursor, int warp, int row_tile,
                                         float (&sums)[Tokens / 2]) {
  const Linear& linear = block.problem.job.matrices.parts[0];
  cursor.stage = 0;
  if constexpr (Decodes) {
    with_any_storage(linear, [&](auto stored) {
      using Stored = decltype(stored);
      if constexpr (Stored::kCoded) {
        if (block.problem.shape.input_parts == 1) return multiply_codes<Stored>(block, cursor, warp, row_tile, sums);
      }
      if constexpr (Tokens <= max_tile_tokens(2)) multiply_parts<Stored>(block, cursor, warp, row_tile, sums);
    });
  } else {
    const auto in_either_layout = [&](auto operand) {
      if (linear.column_major) return multiply_in_place<decltype(operand), true>(block, cursor, warp / 4, sums);
      multiply_in_place<decltype(operand), false>(block, cursor, warp / 4, sums);
    };
    linear.weight.type == Type::kFloat16 ? in_either_layout(Float16{}) : in_either_layout(Bfloat16{});
  }
}

}  // namespace opsmith::inference::gemm::sm90
