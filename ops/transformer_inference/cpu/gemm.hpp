// Blocked GEMM on one thread, for weights of any storage. For kernels.cpp only.
//
// The inputs have been packed once, for all threads. A task makes a block of outputs, up to kGemmRows rows by
// kGemmGroups groups of tokens, whose sums stay in the L2 cache:
//
//     for each chunk of columns          its packed inputs stay in the L2 cache
//       for each strip of rows           decoded and packed into the L1 cache, while the next one is prefetched
//         for each two groups of tokens  the microkernel
//     transpose the sums, and run the epilogue
//
// An output adds up its chunks in order, and the chunks depend on the number of columns alone. So neither the threads
// nor the other tokens can change it.
#pragma once

#include "cpu/bfloat16_units.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/packing.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::GemmKernels;
using inference::GemmTask;
using inference::kChunkWords;
using inference::PackedInputs;

// A task has 128 tokens at most, or 256 with AVX-512, whose processors have larger L2 caches.
inline constexpr int64_t kGemmGroups = kLanes == 4 ? 32 : 16;

template <class Unit>
OPSMITH_INLINE int64_t depth_of(int64_t columns) {
  return round_up(columns, kRun) / Unit::kWordColumns;
}

template <class Unit>
void pack_inputs(const Linear& /*linear*/, const float* x, const PackedInputs& inputs, int64_t group, int64_t chunk) {
  const float* rows[kLanes];
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    const int64_t token = group * kLanes + lane;
    rows[lane] = token < inputs.tokens ? x + token * inputs.columns + chunk * inputs.chunk_columns : nullptr;
  }
  const int64_t columns = inputs.columns_in(chunk);
  pack_group<Unit>(rows, columns, depth_of<Unit>(columns), inputs.at(group, chunk));
}

template <class Unit>
int64_t group_words(const Linear& /*linear*/, int64_t chunk_columns) {
  return chunk_columns / Unit::kWordColumns * kLanes;
}

// A unit for floats, with the function that packs a matrix's strips for it.
template <class Unit>
class FloatStrips : public Unit {
 public:
  FloatStrips(const Linear& linear, float* memory)
      : linear_(linear), pack_(weight_packer<Unit>(linear)), strips_(memory) {}

  void pack(const WeightBlock& block) { pack_(linear_, block, depth_of<Unit>(block.columns), strips_); }

 private:
  const Linear& linear_;
  void (*pack_)(const Linear&, const WeightBlock&, int64_t, float*);
  float* strips_;
};

// A strip times any number of groups.
template <class Unit>
void multiply_groups(const Unit& unit, MicroTile tile, int64_t groups, Prefetcher& upcoming) {
  for (; groups >= 2; groups -= 2, tile.b += 2 * tile.b_stride, tile.c += 2 * tile.c_stride)
    unit.template multiply<2>(tile, upcoming);
  if (groups == 1) unit.template multiply<1>(tile, upcoming);
}

inline Prefetcher prefetcher_for(const Linear& linear, const WeightBlock& block, int64_t steps) {
  const auto* bytes = linear.weight.as<uint8_t>();
  const int64_t bits = linear.bits();
  if (linear.column_major) {
    const int64_t stride = linear.rows * bits / 8;
    return {bytes + block.column * stride + block.row * bits / 8, block.rows * bits / 8, stride, block.columns, steps};
  }
  for (int64_t row = block.row; linear.coded() && row < block.row + block.rows; ++row)
    prefetch(linear.scales + row * linear.groups() + (block.column >> linear.group_shift));
  const int64_t stride = linear.row_bytes();
  return {bytes + block.row * stride + block.column * bits / 8, ceil_div<int64_t>(block.columns * bits, 8), stride,
          block.rows, steps};
}

inline void finish_group(const Product& job, const GemmTask& task, int64_t group, const float* sums) {
  constexpr int64_t kStride = kPiece + kLineWords;
  alignas(kCacheLine) float by_token[kLanes * kStride];
  const int64_t first = (task.group + group) * kLanes;
  for (int64_t done = 0; done < task.rows; done += kPiece) {
    const int64_t count = smaller(kPiece, task.rows - done);
    for (int64_t row = 0; row < count; row += kLanes)
      transpose(sums + (done + row) * kLanes, kLanes, by_token + row, kStride);
    for (int64_t lane = 0; lane < smaller(kLanes, job.tokens - first); ++lane)
      epilogue(job, first + lane, task.row + done, count, by_token + lane * kStride);
  }
}

template <class Unit>
void multiply_block(const Product& job, const PackedInputs& inputs, const GemmTask& task) {
  const Linear& linear = job.linear;
  const int64_t pack_rows = linear.column_major ? inference::kPackedRows : Unit::kStripRows;
  const int64_t packs = ceil_div(task.rows, pack_rows);
  const int64_t chunks = inputs.chunks();
  // With few tokens all the inputs stay in the cache, and memory is the limit. Rows are then read from end to end.
  const bool rows_first = task.groups <= 2 && !linear.column_major;
  const auto block_at = [&](int64_t index) {
    const int64_t row = (rows_first ? index / chunks : index % packs) * pack_rows;
    const int64_t chunk = rows_first ? index % chunks : index / packs;
    return WeightBlock{task.row + row, smaller(pack_rows, task.rows - row), chunk * inputs.chunk_columns,
                       inputs.columns_in(chunk)};
  };

  float* strips = task.scratch;
  float* sums = task.scratch + inference::kPackedRows * kChunkWords;
  const int64_t computed_rows = round_up(task.rows, Unit::kStripRows);
  const int64_t group_sums = round_up(computed_rows, kLanes) * kLanes;
  Unit unit(linear, strips);
  WeightBlock next = block_at(0);
  for (int64_t index = 1; index <= packs * chunks; ++index) {
    const WeightBlock block = next;
    const int64_t depth = depth_of<Unit>(block.columns);
    unit.pack(block);
    Prefetcher upcoming;
    if (index < packs * chunks) {
      next = block_at(index);
      const int64_t tiles = ceil_div(block.rows, Unit::kStripRows) * ceil_div<int64_t>(task.groups, 2);
      upcoming = prefetcher_for(linear, next, tiles * depth / Unit::kStepWords);
    }
    const float* groups = inputs.at(task.group, block.column / inputs.chunk_columns);
    for (int64_t row = 0; row < block.rows; row += Unit::kStripRows) {
      float* own = sums + (block.row - task.row + row) * kLanes;
      multiply_groups(unit,
                      {strips + row * depth, groups, inputs.group_words, own, group_sums, depth, block.column > 0},
                      task.groups, upcoming);
    }
  }
  for (int64_t group = 0; group < task.groups; ++group) {
    float* own = sums + group * group_sums;
    // The last square that is transposed may reach past the last strip.
    for (int64_t row = computed_rows; row * kLanes < group_sums; ++row) store(own + row * kLanes, splat(0));
    finish_group(job, task, group, own);
  }
}

// A group costs the same however few of its lanes hold a token, so GEMV is faster below `min_tokens`.
template <class Unit>
constexpr GemmKernels gemm_on(int64_t min_tokens) {
  static_assert(inference::kPackedRows % Unit::kStripRows == 0 && inference::kPackedRows % kLanes == 0);
  return {min_tokens,
          kLanes,
          kGemmGroups,
          Unit::kStripRows,
          Unit::kWordColumns,
          kRun,
          group_words<Unit>,
          pack_inputs<Unit>,
          multiply_block<FloatStrips<Unit>>};
}

inline const GemmKernels& gemm_kernels([[maybe_unused]] bool takes_bfloat16) {
  static constexpr GemmKernels kFma = gemm_on<FmaUnit>(13);
#ifdef OPSMITH_HAS_AMX
  if (takes_bfloat16) {
    static constexpr GemmKernels kAmx = gemm_on<AmxUnit>(5);
    static constexpr GemmKernels kDot = gemm_on<Avx512Bf16Unit>(7);
    static const GemmKernels& best = !Avx512Bf16Unit::is_present() ? kFma : Tiles::are_present() ? kAmx : kDot;
    return best;
  }
#endif
  return kFma;
}

}  // namespace opsmith::OPSMITH_ISA
