// How a GEMV is cut up: a pure function of its shape and of the GPU's size.
//
// A block takes some weight rows and all the tokens, a stage of columns at a time. Its consumer warps share the rows
// and each stage's columns. Where the blocks would read more inputs than weights, they take more rows and only a part
// of the columns (split-K), and the next kernel adds their partial sums in a fixed order.
//
//     shared memory:   | header | slot 0 | slot 1 | ... | inputs |
//     a slot:          a line for each row:            | weights of the stage | their scales | padding |
//                      or, column-major, each column:  | weights of the block's rows | padding |
//     the inputs:      a line for each part of each token, with several stages: | span | span | ... | padding |
//     a span:          64 columns as 16-bit numbers, and if the prologue made them in float16, their scale
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/gpu_limits.hpp"
#include "common/host_device.hpp"

namespace opsmith::inference::gemv {

inline constexpr int kTileRows = 16;  // of the MMA's A operand
inline constexpr int kTileLines = 8;  // of its B operand
inline constexpr int kMaxLines = 32;
inline constexpr int kSpanColumns = 64;
inline constexpr int kPlainSpanBytes = 2 * kSpanColumns;
inline constexpr int kScaledSpanBytes = kPlainSpanBytes + 16;
inline constexpr int kMaxBlockRows = 256;
inline constexpr int kMaxSlots = 8;
inline constexpr int kMaxSplits = 4;
// Of a block's weights, before its inputs are ready. With more, the kernel that makes those waits for the memory.
inline constexpr int kEarlyBytes = 128 << 10;
inline constexpr int kHeaderBytes = 384;
// Bounds the partial sums: the splits times the weight rows.
inline constexpr int kMaxSplitRows = 1 << 16;

// Without cp.async, stages pass through registers. Two teams of producers take turns, and a thread holds at most so
// many pieces of scales, of inputs and of weights.
inline constexpr int kStagedPieces = 8;
OPSMITH_INLINE constexpr int staged_weight_pieces(bool converts_inputs) { return converts_inputs ? 12 : kStagedPieces; }

// A warp's tiles of rows. Two halve its reads of the inputs.
OPSMITH_INLINE constexpr int warp_tiles(int line_tiles) { return line_tiles == 1 ? 1 : 2; }
// As many as leave each the registers that it needs. Only Hopper's memory is fast enough to need more than 16.
OPSMITH_INLINE constexpr int max_warps(int line_tiles, int architecture) {
  return line_tiles <= 2 && architecture == 90 ? 20 : 16;
}
// The columns that a warp decodes at a time, which share one scale.
OPSMITH_INLINE constexpr int unit_columns(int bits, int group_columns) {
  return bits == 32 || group_columns == 32 ? 32 : 64;
}

inline int power_above(int value) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value))); }
inline int power_below(int value) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(value))); }
inline int shift_of(int power) { return std::countr_zero(static_cast<unsigned>(power)); }

struct Shape {
  int lines;             // the tokens, times two if each input is a leading part and a remainder
  int span_bytes;        // of the inputs
  bool converts_inputs;  // whether blocks read float32 inputs and do the prologue themselves; at most 8 lines
  bool may_split;
  int rows[3];
  bool gated;
  int columns;
  int bits;
  int group_columns;  // 0 for floats
  bool column_major;

  int halves() const { return gated ? 2 : 1; }
  int all_rows() const { return rows[0] + rows[1] + rows[2]; }
  int line_tiles() const { return power_above(ceil_div(lines, kTileLines)); }

  // A block keeps to one matrix, or to the same rows of a gate and of the matrix that it multiplies.
  int row_blocks(int block_rows) const {
    if (gated) return ceil_div(rows[0], block_rows / 2);
    return ceil_div(rows[0], block_rows) + ceil_div(rows[1], block_rows) + ceil_div(rows[2], block_rows);
  }
};

// How a team of threads, a power of two, copies some lines. Neighbouring threads share a line. Each further pass takes
// the next lines, or if those are few and long, the next stretch of the same ones.
struct Passes {
  int line_threads;
  bool run_along;
  int count;

  Passes(int lines, int line_pieces, int team) : run_along(power_above(line_pieces) > team) {
    line_threads = run_along ? std::max(team / power_above(lines), 1) : power_above(line_pieces);
    count = run_along ? ceil_div(line_pieces, line_threads) : ceil_div(lines, team / line_threads);
  }

  // Whole sectors, and for the most part whole cache lines.
  bool are_coalesced() const { return !run_along || line_threads >= 4; }
};

// What is chosen. All else follows from it.
struct Choice {
  int block_rows;  // a multiple of 8 for each half
  int splits;
  int producers;      // warps of a team: 2 or 4
  int consumers;      // at most
  int stage_columns;  // whole spans, and whole groups
  int shared_bytes;   // at most
};

struct Tiling {
  int line_tiles;
  int block_rows;
  int row_blocks;
  int team_threads;
  int producer_threads;
  int row_warps;
  int column_warps;
  int splits;
  int split_stages;
  int stage_columns;
  int line_bytes;  // of weights
  int weight_pitch;
  int slot_bytes;
  int slots;
  int early_stages;       // whose weights are copied before the inputs are ready
  int stage_input_bytes;  // of a line
  int input_pitch;
  int input_stages;  // that shared memory holds at once
  int sum_pitch;     // the warps' sums meet in the slots' place, as [column warps, tokens, sum_pitch] floats
  int shared_bytes;

  int threads() const { return producer_threads + 32 * row_warps * column_warps; }
};

// Lines that are an odd number of `width` bytes apart give reads of that width no bank conflicts.
inline int odd_pitch(int bytes, int width) { return (ceil_div(bytes, width) | 1) * width; }

// Weights that must be scaled into float16's range leave registers for fewer sums.
OPSMITH_INLINE constexpr int max_lines(bool rescales) { return rescales ? kMaxLines / 2 : kMaxLines; }

inline Tiling lay_out(const Shape& shape, const Choice& choice, const GpuLimits& gpu) {
  Tiling tiling{};
  tiling.line_tiles = shape.line_tiles();
  tiling.block_rows = choice.block_rows;
  tiling.row_blocks = shape.row_blocks(choice.block_rows);
  tiling.stage_columns = choice.stage_columns;
  const int stages = ceil_div(shape.columns, choice.stage_columns);
  tiling.split_stages = ceil_div(stages, choice.splits);
  tiling.splits = ceil_div(stages, tiling.split_stages);

  const int unit = unit_columns(shape.bits, shape.group_columns);
  const int warp_rows = warp_tiles(tiling.line_tiles) * kTileRows;
  tiling.team_threads = 32 * choice.producers;
  tiling.producer_threads = gpu.has_async_copy() ? tiling.team_threads : 2 * tiling.team_threads;
  const int consumers =
      std::min(choice.consumers, max_warps(tiling.line_tiles, gpu.architecture) - tiling.producer_threads / 32);
  tiling.row_warps = ceil_div(choice.block_rows, warp_rows);
  tiling.column_warps =
      std::clamp(power_below(consumers / tiling.row_warps), 1, power_above(choice.stage_columns / kSpanColumns));
  tiling.sum_pitch = tiling.row_warps * warp_rows + 4;

  tiling.line_bytes = (shape.column_major ? choice.block_rows : choice.stage_columns) * shape.bits / 8;
  // cp.async is a tenth slower where a sector of 32 bytes does not land on one, which costs more than bank conflicts.
  const int alignment = gpu.has_async_copy() ? 32 : 16;
  const bool coded = shape.group_columns > 0;
  const int scale_bytes = coded ? choice.stage_columns / shape.group_columns * 4 : 0;
  const int read_bytes = coded ? power_below(unit * shape.bits / 8) : 16;
  tiling.weight_pitch = odd_pitch(tiling.line_bytes + scale_bytes, std::max(read_bytes, alignment));
  tiling.slot_bytes = (shape.column_major ? choice.stage_columns : choice.block_rows) * tiling.weight_pitch;

  const int lines = tiling.line_tiles == 1 ? shape.lines : tiling.line_tiles * kTileLines;
  tiling.stage_input_bytes = choice.stage_columns / kSpanColumns * shape.span_bytes;
  const int stage_inputs = lines * tiling.stage_input_bytes;
  const int room = choice.shared_bytes - kHeaderBytes - lines * 2 * alignment;
  const int most_slots = std::min(tiling.split_stages, gpu.has_async_copy() ? kMaxSlots : 2);
  if (shape.converts_inputs) {
    const bool takes_all = tiling.split_stages * stage_inputs <= room / 2;
    tiling.input_stages = takes_all ? tiling.split_stages : std::max(room / 3 / stage_inputs, 1);
    tiling.slots = std::min(most_slots, (room - tiling.input_stages * stage_inputs) / tiling.slot_bytes);
  } else {
    tiling.input_stages = tiling.slots = std::min(most_slots, room / (tiling.slot_bytes + stage_inputs));
  }
  // Decoding takes longer than copying, so codes gain nothing from a head start of more than a stage.
  tiling.early_stages = std::min(tiling.slots, coded ? 1 : std::max(2, kEarlyBytes / tiling.slot_bytes));
  tiling.input_pitch =
      odd_pitch(tiling.input_stages * tiling.stage_input_bytes, coded || shape.converts_inputs ? 16 : alignment);
  tiling.shared_bytes = kHeaderBytes + std::max(tiling.slots * tiling.slot_bytes + lines * tiling.input_pitch,
                                                tiling.column_warps * shape.lines * tiling.sum_pitch * 4);
  return tiling;
}

inline Passes weight_passes(const Shape& shape, const Tiling& tiling) {
  const int team = tiling.team_threads / shape.halves();
  if (shape.column_major) return {tiling.stage_columns, tiling.line_bytes / shape.halves() / 16, team};
  return {tiling.block_rows / shape.halves(), tiling.line_bytes / 16, team};
}

inline Passes scale_passes(const Shape& shape, const Tiling& tiling, int piece_groups) {
  return {tiling.block_rows / shape.halves(), tiling.stage_columns / shape.group_columns / piece_groups,
          tiling.team_threads / shape.halves()};
}

inline Passes input_passes(const Shape& shape, const Tiling& tiling) {
  return {shape.lines, tiling.stage_input_bytes / 16, tiling.team_threads};
}

inline bool fits(const Shape& shape, const Tiling& tiling, const GpuLimits& gpu) {
  const auto allows = [&](const Passes& passes, int staged = kStagedPieces) {
    return passes.are_coalesced() && (gpu.has_async_copy() || passes.count <= staged);
  };
  return tiling.slots >= std::min(2, tiling.split_stages) && tiling.shared_bytes <= gpu.block_shared_bytes &&
         tiling.threads() <= 32 * max_warps(tiling.line_tiles, gpu.architecture) &&
         allows(weight_passes(shape, tiling), staged_weight_pieces(shape.converts_inputs)) &&
         (shape.group_columns == 0 || allows(scale_passes(shape, tiling, 1))) &&
         (shape.converts_inputs || allows(input_passes(shape, tiling)));
}

inline int min_stage_columns(const Shape& shape) { return shape.group_columns > 0 ? 128 : kSpanColumns; }

// The fewest rows with which the blocks make whole waves.
inline int block_rows_for(const Shape& shape, int splits, int blocks, int max_rows) {
  const int step = 8 * shape.halves() * (shape.column_major && shape.bits == 16 ? 2 : 1);
  max_rows = std::max(max_rows / step, 1) * step;
  const int waves = ceil_div(shape.row_blocks(max_rows) * splits, blocks);
  const int64_t wanted = int64_t{waves} * blocks;
  int rows = round_up(static_cast<int>(ceil_div(int64_t{shape.all_rows()} * splits, wanted)), step);
  while (rows < max_rows && shape.row_blocks(rows) * splits > wanted) rows += step;
  return std::min(rows, max_rows);
}

// Chooses the largest stage of up to `stage_bytes` that fits, with fewer rows if need be.
inline Tiling fit(const Shape& shape, Choice choice, int stage_bytes, const GpuLimits& gpu) {
  for (;; choice.block_rows = round_up(choice.block_rows / 2, 8 * shape.halves())) {
    const int column_bits = choice.block_rows * shape.bits + (shape.converts_inputs ? 0 : 16 * shape.lines);
    choice.stage_columns = std::max(
        std::min(power_below(8 * stage_bytes / column_bits), power_above(ceil_div(shape.columns, choice.splits))),
        min_stage_columns(shape));
    for (; choice.stage_columns >= min_stage_columns(shape); choice.stage_columns /= 2) {
      const Tiling tiling = lay_out(shape, choice, gpu);
      if (fits(shape, tiling, gpu)) return tiling;
    }
    if (choice.block_rows == 8 * shape.halves()) return {};
  }
}

// The rows that a block takes the time of: decoding keeps its warps busy, and a multiprocessor's four schedulers take
// as long as the one with the most.
inline int busy_rows(const Shape& shape, int rows, int consumers) {
  if (shape.group_columns == 0) return rows;
  const int warp_rows = warp_tiles(shape.line_tiles()) * kTileRows;
  const int row_warps = ceil_div(rows, warp_rows);
  const int column_warps = power_below(consumers / row_warps);
  return round_up(row_warps * column_warps, 4) * warp_rows / column_warps;
}

// Splits cost the bytes of their partial sums and the time of a kernel, and save each block the reading of inputs.
inline int splits_for(const Shape& shape, int max_rows, int consumers, const GpuLimits& gpu) {
  constexpr int64_t kBytesInKernelTime = 64 << 10;
  int best = 1;
  int64_t least = INT64_MAX;
  for (int splits = 1; splits <= kMaxSplits; splits *= 2) {
    const int rows = block_rows_for(shape, splits, gpu.multiprocessors, max_rows);
    const int64_t waves = ceil_div(shape.row_blocks(rows) * splits, gpu.multiprocessors);
    const int column_bytes = busy_rows(shape, rows, consumers) * shape.bits / 8 + 2 * shape.lines;
    int64_t bytes = waves * ceil_div(shape.columns, splits) * column_bytes;
    if (splits > 1)
      bytes += kBytesInKernelTime + int64_t{8} * splits * shape.lines * shape.all_rows() / gpu.multiprocessors;
    if (bytes < least) best = splits;
    least = std::min(least, bytes);
    const bool has_few_inputs = 5 * 16 * shape.lines <= rows * shape.bits;
    if (!shape.may_split || has_few_inputs || shape.all_rows() > kMaxSplitRows / (2 * splits)) break;
  }
  return best;
}

// The fewer the lines, the more warps it takes to hide the latencies of decoding.
inline int consumers_for(const Shape& shape, const GpuLimits& gpu) {
  if (!gpu.has_async_copy() || shape.bits == 16) return 8;
  return std::min(16 - 4 * shift_of(shape.line_tiles()), max_warps(shape.line_tiles(), gpu.architecture) - 4);
}

// Hopper's memory delivers a few rows faster than eight warps convert a single token and multiply them.
inline int consumers_for(const Shape& shape, int block_rows, const GpuLimits& gpu) {
  const bool is_small = shape.converts_inputs && shape.lines == 2 && block_rows <= 64 && gpu.architecture == 90;
  return is_small ? 16 : consumers_for(shape, gpu);
}

// The rest is for the small kernels on either side.
inline int max_shared_bytes(const GpuLimits& gpu) {
  return gpu.block_shared_bytes - (gpu.architecture >= 90 ? 11 << 10 : 0);
}

// A block has its multiprocessor to itself: were there room for two, PDL would put some of the next kernel's in pairs
// and leave other multiprocessors idle.
inline int min_shared_bytes(const GpuLimits& gpu) {
  return gpu.architecture >= 90 ? gpu.multiprocessor_shared_bytes / 2 : 0;
}

// The launch has that many products of this shape.
inline Tiling tile(const Shape& shape, const GpuLimits& gpu, int products = 1) {
  const bool coded = shape.group_columns > 0;
  const int consumers = consumers_for(shape, gpu);
  const int max_rows =
      std::min(consumers * warp_tiles(shape.line_tiles()) * kTileRows, shape.bits == 32 ? 128 : kMaxBlockRows);
  const int splits = splits_for(shape, max_rows, consumers, gpu);
  const int shared_bytes = max_shared_bytes(gpu);
  const int block_rows = block_rows_for(shape, splits * products, gpu.multiprocessors, max_rows);
  Choice choice{.block_rows = block_rows,
                .splits = splits,
                .producers = shape.converts_inputs && gpu.has_async_copy() ? 2 : 4,
                .consumers = consumers_for(shape, block_rows, gpu),
                .stage_columns = 0,
                .shared_bytes = shared_bytes};
  // Each stage costs a barrier, and for codes a refill of the pipeline that decodes them.
  const int stage_bytes =
      coded || !gpu.has_async_copy() ? std::min(shared_bytes * 2 / 5, 72 << 10) : std::min(shared_bytes / 4, 48 << 10);
  // With that many consumers, a block that holds all its weights takes them in two stages. Its inputs would wait behind
  // more than kEarlyBytes, and a stage's padding does not count.
  constexpr int kMaxHeldBytes = 160 << 10;
  const bool holds_all = choice.consumers > consumers && int64_t{block_rows} * shape.columns * 2 <= kMaxHeldBytes;
  if (holds_all) choice.producers = 4;
  Tiling tiling = fit(shape, choice, holds_all ? kMaxHeldBytes / 2 : stage_bytes, gpu);
  if (holds_all)
    tiling.early_stages = std::min(tiling.slots, kEarlyBytes / (tiling.block_rows * tiling.stage_columns * 2));
  tiling.shared_bytes = std::max(tiling.shared_bytes, min_shared_bytes(gpu));
  return tiling;
}

// Of the next matrix: about what the memory delivers between two kernels, if the L2 cache has room for it.
inline int prefetch_bytes(const GpuLimits& gpu) { return std::min(gpu.l2_bytes / 3, gpu.multiprocessors * (64 << 10)); }

}  // namespace opsmith::inference::gemv
