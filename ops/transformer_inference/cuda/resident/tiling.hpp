// How the resident kernel cuts up a layer's products and its shared memory. Pure host arithmetic.
//
// A block owns some rows of each matrix, in bands of 8 or 16. One piece of a band's columns is a stage of the ring.
// A pass takes as many bands as there is room for sums of, and a chunk as many pieces as there is room for inputs of:
//
//               chunk 0         chunk 1
//            piece   piece   piece   piece
//   band   |   0   |   2   |   4   |   6   |   pass 0      the numbers give the order of the stages
//   band   |   1   |   3   |   5   |   7   |
//   band   |   8   |   9   |  10   |  11   |   pass 1
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "common/gpu_limits.hpp"
#include "matrix.hpp"

namespace opsmith::inference::resident {

inline constexpr int kMaxTokens = 8;
inline constexpr int kWarps = 8;       // that multiply and attend
inline constexpr int kOtherWarps = 4;  // that fetch weights or run the epilogues
inline constexpr int kMaxProducers = kOtherWarps - 1;
inline constexpr int kMaxStages = 12;
inline constexpr int kMaxTasks = 16;  // of a layer's attention, for one block

// A layer's products, in order.
enum Phase : int { kQkv, kOutput, kUp, kDown, kPhases };

// A warp multiplies a slice of columns at a time. A token's slice of the input takes kSliceBytes of shared memory.
inline constexpr int kSliceColumns = 128;
inline constexpr int kSliceBytes = 544;

// A stage has a header, 8 rows of weights, padded against bank conflicts, and for codes as many rows of scales.
inline constexpr int kStageHeaderBytes = 128;
inline constexpr int kStageRows = 8;
inline constexpr int kStageRowBytes = 2048;
inline constexpr int kStageRowStride = kStageRowBytes + 16;
inline constexpr int kStageScales = 64;
inline constexpr int kScaleRowStride = kStageScales + 4;

// Each warp's sums of 8 rows for one token, padded too.
inline constexpr int kSumsBytes = (kWarps + 1) * kStageRows * 4;

// The step's batches, the block's attention tasks and the norms' sums come first.
inline constexpr int kControlBytes = 2048;

// How a stage is read. kWideInt4 has twice the columns of other codes, and needs groups of 64 or more.
enum class Format : int32_t { kWideInt4, kInt4, kInt8, kFp8, kFp6, k16Bit, kFloat32, k16BitColumns, kFloat32Columns };

OPSMITH_INLINE constexpr bool is_coded(Format format) { return format < Format::k16Bit; }
OPSMITH_INLINE constexpr bool is_column_major(Format format) { return format >= Format::k16BitColumns; }
// Column-major bands are a whole sector of 32 bytes wide.
OPSMITH_INLINE constexpr int band_rows_of(Format format) { return format == Format::k16BitColumns ? 16 : 8; }
OPSMITH_INLINE constexpr int most_piece_columns(Format format) {
  return format == Format::kWideInt4 ? 4096 : is_coded(format) ? 2048 : format == Format::k16Bit ? 1024 : 512;
}

inline Format format_of(const Linear& linear) {
  switch (linear.coding) {
    case Coding::kInt4:
      return linear.group_columns() >= 64 && linear.columns > most_piece_columns(Format::kInt4) ? Format::kWideInt4
                                                                                                : Format::kInt4;
    case Coding::kInt8: return Format::kInt8;
    case Coding::kFp8: return Format::kFp8;
    case Coding::kFp6: return Format::kFp6;
    case Coding::kFloats: break;
  }
  if (linear.weight.type == Type::kFloat32) return linear.column_major ? Format::kFloat32Columns : Format::kFloat32;
  return linear.column_major ? Format::k16BitColumns : Format::k16Bit;
}

// Whether a matrix is made of whole bands, and its stages of whole 16-byte vectors.
inline bool has_whole_stages(const Linear& linear) {
  return linear.rows % band_rows_of(format_of(linear)) == 0 && linear.columns % (linear.column_major ? 64 : 32) == 0 &&
         linear.row_bytes() % 16 == 0 && is_aligned(linear.weight.data, 16);
}

struct PhaseTiling {
  int block_outputs = 0;  // whole bands; the last blocks have fewer or none
  int pass_bands = 0;     // with a gate, its bands and the other matrix's alternate
  int pieces = 0;
  int chunk_pieces = 0;
};

struct Tiling {
  Format format = Format::k16Bit;
  int band_rows = 0;
  int piece_columns = 0;
  PhaseTiling phases[kPhases];
  int stages = 0;
  int stage_bytes = 0;
  int producers = 0;  // warps, each with one stage in flight

  // Offsets into shared memory. The block's rows of the residual stream lie at kControlBytes.
  int sums = 0;  // [a pass's rows / 8][tokens], of kSumsBytes each
  int room = 0;  // for a chunk of inputs, or for attention
  int ring = 0;

  int shared_bytes() const { return ring + stages * stage_bytes; }
};

// A step's layer. Its matrices are stored alike, and have whole stages.
struct LayerWork {
  std::array<Matrices, kPhases> products;
  int tokens = 1;
  int attention_tasks = 0;
  int attention_bytes = 0;  // of shared memory
};

namespace detail {

// Tokens are multiplied in pairs, so an odd last one has a slice read after it.
constexpr int input_bytes(int64_t columns, int tokens) {
  return (ceil_div(static_cast<int>(columns), kSliceColumns) * tokens + tokens % 2) * kSliceBytes;
}

inline void share_out_rows(Tiling& tiling, const LayerWork& work, int blocks) {
  const auto rows_for = [&](int phase, int owners) {
    return round_up(ceil_div(static_cast<int>(work.products[phase].outputs()), owners), tiling.band_rows);
  };
  for (int phase = 0; phase < kPhases; ++phase) {
    tiling.phases[phase].block_outputs = rows_for(phase, blocks);
    tiling.phases[phase].pieces = ceil_div(static_cast<int>(work.products[phase].columns()), tiling.piece_columns);
  }
  // If the others can hold all the weights for queries, keys and values, the blocks that attend get none, and load
  // their cached keys meanwhile.
  constexpr int kMaxWaitingStages = 8;
  if (work.attention_tasks >= blocks) return;
  const int rows = rows_for(kQkv, blocks - work.attention_tasks);
  PhaseTiling& qkv = tiling.phases[kQkv];
  if (rows / tiling.band_rows * qkv.pieces <= kMaxWaitingStages) qkv.block_outputs = rows;
}

// That a block takes in a layer.
inline int layer_stages(const Tiling& tiling, const LayerWork& work) {
  int stages = 0;
  for (int index = 0; index < kPhases; ++index) {
    const PhaseTiling& phase = tiling.phases[index];
    stages += phase.block_outputs / tiling.band_rows * (work.products[index].gated ? 2 : 1) * phase.pieces;
  }
  return stages;
}

// Loads in flight hold up the values that blocks wait for, so there are as few as keep up with the products. One is
// enough only with TMA, and codes and 16-bit columns take the producers longest.
inline int producers_for(const Tiling& tiling, const LayerWork& work, const GpuLimits& gpu) {
  constexpr int kMaxStagesForTwo = 40;
  if (!gpu.has_async_copy()) return kMaxProducers;
  const int stages = layer_stages(tiling, work);
  if (is_coded(tiling.format) || tiling.format == Format::k16BitColumns || stages > kMaxStagesForTwo)
    return std::min(kMaxProducers, tiling.stages);
  // More tokens leave it more time.
  const int most_for_one = work.tokens > 2 ? 22 : 16;
  return stages <= most_for_one && gpu.architecture == 90 && tiling.format == Format::k16Bit ? 1 : 2;
}

// Cuts the phases into chunks and passes. Returns roughly the microseconds that a layer loses by its cuts and by the
// ring's length, or nothing if a piece's inputs do not fit.
inline std::optional<double> fit(Tiling& tiling, const LayerWork& work, const GpuLimits& gpu, int sum_rows) {
  const int room = tiling.ring - tiling.room;
  if (room < work.attention_bytes) return std::nullopt;
  // A short ring leaves memory idle while the blocks wait for one another, and while they stream. Codes wait
  // more for the consumers, and without cp.async the producers' registers lengthen the ring.
  const int depth = tiling.stages + (gpu.has_async_copy() ? 0 : 1);
  double cost = (is_coded(tiling.format) ? 0.6 : 1.3) * layer_stages(tiling, work) / (depth * depth);
  const double chunk_cost = gpu.has_async_copy() ? 1.0 : 1.3;
  for (int index = 0; index < kPhases; ++index) {
    PhaseTiling& phase = tiling.phases[index];
    const Matrices& matrices = work.products[index];
    const int whole = input_bytes(matrices.columns(), work.tokens);
    phase.chunk_pieces = whole <= room ? phase.pieces : room / input_bytes(tiling.piece_columns, work.tokens);
    if (phase.chunk_pieces == 0) return std::nullopt;
    const int together = matrices.gated ? 2 : 1;
    const int own = phase.block_outputs / tiling.band_rows;
    const int passes = ceil_div(own, sum_rows / (tiling.band_rows * together));
    phase.pass_bands = ceil_div(own, passes) * together;
    const int chunks = ceil_div(phase.pieces, phase.chunk_pieces);
    // A token's input takes about a microsecond for 8,192 columns.
    const double reading = chunk_cost * chunks + static_cast<double>(matrices.columns() * work.tokens) / 8192;
    cost += reading * (chunks > 1 ? passes : 1) + 0.5 * passes;
  }
  return cost;
}

// Shares the shared memory among the ring, the sums and the inputs.
inline std::optional<Tiling> lay_out(Tiling tiling, const LayerWork& work, const GpuLimits& gpu) {
  constexpr int kAlignment = 128;
  constexpr int kLeastSumRows = 32;
  share_out_rows(tiling, work, gpu.multiprocessors);
  int most_rows = kLeastSumRows;
  for (int phase = 0; phase < kPhases; ++phase)
    most_rows = std::max(most_rows, tiling.phases[phase].block_outputs * (work.products[phase].gated ? 2 : 1));
  tiling.sums = kControlBytes + 4 * work.tokens * tiling.phases[kDown].block_outputs;

  std::optional<Tiling> best;
  double least_cost = 0;
  // Without cp.async, stages wait in the producers' registers, and each producer has a pair of named barriers.
  const int most_stages = gpu.has_async_copy() ? kMaxStages : kMaxProducers;
  for (tiling.stages = 2; tiling.stages <= most_stages; ++tiling.stages) {
    tiling.ring = (gpu.block_shared_bytes - tiling.stages * tiling.stage_bytes) / kAlignment * kAlignment;
    tiling.producers = producers_for(tiling, work, gpu);
    for (int parts = 1; most_rows / parts >= kLeastSumRows / 2; parts += ceil_div(parts, 4)) {
      const int sum_rows = round_up(ceil_div(most_rows, parts), kLeastSumRows);
      tiling.room = round_up(tiling.sums + sum_rows / kStageRows * work.tokens * kSumsBytes, kAlignment);
      const std::optional<double> cost = fit(tiling, work, gpu, sum_rows);
      if (!cost || (best && *cost >= least_cost)) continue;
      best = tiling;
      least_cost = *cost;
    }
  }
  return best;
}

}  // namespace detail

// Every block reads and converts every token's inputs, which separate kernels do once. Up to a point that costs less
// than the gaps between those kernels. The point is about the same for each generation's code.
inline bool beats_separate_kernels(const LayerWork& work) {
  constexpr int64_t kMaxExtraInputs = 27'000;
  int64_t columns = 0;
  for (const Matrices& matrices : work.products) columns += matrices.columns();
  return (work.tokens - 1) * columns <= kMaxExtraInputs;
}

// Nothing if the GPU's shared memory is too small.
inline std::optional<Tiling> plan_tiling(const LayerWork& work, const GpuLimits& gpu) {
  if (work.attention_tasks > kMaxTasks * gpu.multiprocessors) return std::nullopt;
  Tiling tiling;
  tiling.format = format_of(work.products[kQkv].parts[0]);
  tiling.band_rows = band_rows_of(tiling.format);
  tiling.piece_columns = most_piece_columns(tiling.format);
  tiling.stage_bytes =
      kStageHeaderBytes + kStageRows * (kStageRowStride + (is_coded(tiling.format) ? 4 * kScaleRowStride : 0));
  if (tiling.format != Format::kWideInt4) return detail::lay_out(tiling, work, gpu);
  // Its scales serve 64 columns, all of which must exist.
  if (std::ranges::all_of(work.products, [](const Matrices& own) { return own.columns() % 64 == 0; })) {
    if (const std::optional<Tiling> wide = detail::lay_out(tiling, work, gpu)) return wide;
  }
  tiling.format = Format::kInt4;
  tiling.piece_columns = most_piece_columns(tiling.format);
  return detail::lay_out(tiling, work, gpu);
}

}  // namespace opsmith::inference::resident
