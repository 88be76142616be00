// The producers: warps that take the block's stages in turn and copy them into the ring. They never wait for a result,
// so memory stays busy while the consumers do. Hopper copies rows by TMA, others from sm_80 on by cp.async, and sm_75
// through registers, where a stage also waits for its slot.
#pragma once

#include "common/async_copy.cuh"
#include "cuda/resident/ring.cuh"

namespace opsmith::inference::resident {

// Where a lane finds its 16-byte vectors of a stage: a quarter of each of the stage's rows at a time. For a
// column-major matrix, such a row is one warp's 64 columns, 32 bytes of each, in an order that spares it bank
// conflicts.
struct StageSource {
  static constexpr int kQuarters = 4;
  static constexpr int kQuarterBytes = kStageRowBytes / kQuarters;
  static constexpr int kScaleParts = kStageScales / kWarpSize;

  const char* start;
  unsigned row_stride;
  unsigned quarter_stride;
  int rows;
  int row_bytes;
  // A stage has a scale for every 32 or 64 columns, so those of larger groups are repeated.
  const uint32_t* scales;
  int scale_stride;
  int columns;

  // These call body(row, part, address, exists), where the lane's place in the row is part * 32 + lane.
  template <class Body>
  __device__ __forceinline__ void for_each_vector(int lane, Body body) const {
#pragma unroll
    for (int row = 0; row < kStageRows; ++row) {
#pragma unroll
      for (int part = 0; part < kQuarters; ++part) {
        body(row, part, start + (row * row_stride + part * quarter_stride),
             row < rows && part * kQuarterBytes + 16 * lane < row_bytes);
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_scale(const Program& program, int lane, Body body) const {
    if (!is_coded(program.format)) return;
#pragma unroll
    for (int part = 0; part < kScaleParts; ++part) {
      const int column = (part * kWarpSize + lane) * (program.piece_columns / kStageScales);
      const uint32_t* first = scales + (min(column, columns - 1) >> program.group_shift);
#pragma unroll
      for (int row = 0; row < kStageRows; ++row) body(row, part, first + row * scale_stride, column < columns);
    }
  }
};

class Producer {
 public:
  __device__ __forceinline__ Producer(const Program& program, int number, int lane)
      : program_(program), lane_(lane), skipped_(number), ring_(program, number) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (unsigned product = 0; product < program_.layer_count * kPhases; ++product)
      run_phase(product / kPhases, product % kPhases);
#if __CUDA_ARCH__ >= 800
    ring_.wait_for_last(lane_);
#endif
  }

 private:
  // In the order of tiling.hpp.
  __device__ __forceinline__ void run_phase(int layer, int phase) {
    const PhaseShape& shape = program_.shapes[phase];
#pragma unroll 1
    for (int first_band = 0; first_band < shape.own_bands(); first_band += shape.pass_bands) {
      const int bands = min(shape.pass_bands, shape.own_bands() - first_band);
#pragma unroll 1
      for (int piece = 0, of_chunk = 0; piece < shape.pieces; ++piece) {
#pragma unroll 1
        for (; skipped_ < bands; skipped_ += program_.producers) {
          const StageSource source = source_of(layer, phase, first_band + skipped_, piece);
          fill(source, places_of(skipped_, of_chunk, source.columns));
        }
        skipped_ -= bands;
        of_chunk = of_chunk + 1 < shape.chunk_pieces ? of_chunk + 1 : 0;
      }
    }
  }

  __device__ __forceinline__ StageSource source_of(int layer, int phase, int band, int piece) const {
    const PhaseShape& shape = program_.shapes[phase];
    auto [part, row] = shape.row_of((band >> shape.gated) * program_.band_rows);
    part += band & shape.gated;
    const int matrix = first_matrix(phase) + part;
    const unsigned bits = program_.bits;
    const unsigned column = piece * program_.piece_columns;
    StageSource source;
    source.columns = min(program_.piece_columns, shape.columns - static_cast<int>(column));
    source.start = static_cast<const char*>(program_.tensor(layer, kWeights + matrix));
    source.scale_stride = ((shape.columns - 1) >> program_.group_shift) + 1;
    source.scales = static_cast<const uint32_t*>(program_.tensor(layer, kScales + matrix)) +
                    (row * source.scale_stride + (column >> program_.group_shift));
    if (is_column_major(program_.format)) {
      const unsigned stride = (shape.rows[part] >> 3) * bits;
      const unsigned own_column = bits == 32 ? lane_ / 2 % 4 * 4 + lane_ / 8 : lane_ / 2;
      const unsigned own_vector = (bits == 32 ? lane_ : lane_ ^ lane_ / 8) % 2;
      source.start += uint64_t{column + own_column} * stride + ((row >> 3) * bits + 16 * own_vector);
      source.quarter_stride = 16 * stride;
      source.row_stride = 64 * stride;
      source.rows = source.columns >> 6;
      source.row_bytes = kStageRowBytes;
    } else {
      source.row_stride = (shape.columns >> 3) * bits;
      source.start += uint64_t{source.row_stride} * static_cast<unsigned>(row) + (column / 8 * bits + 16 * lane_);
      source.quarter_stride = StageSource::kQuarterBytes;
      source.rows = kStageRows;
      source.row_bytes = (source.columns >> 3) * bits;
    }
    return source;
  }

  // `band` is counted from the pass's first, and `piece` from the chunk's.
  __device__ __forceinline__ StagePlaces places_of(int band, int piece, int columns) const {
    const auto inputs_at = [&](unsigned column) {
      return shared_address(shared_at<char>(program_.room)) + column / kSliceColumns * program_.tokens * kSliceBytes;
    };
    const int first = piece * program_.piece_columns;
    return {inputs_at(first), inputs_at(first + columns - 1),
            shared_address(shared_at<char>(program_.sums)) +
                band * (program_.band_rows >> 3) * program_.tokens * kSumsBytes};
  }

  __device__ __forceinline__ uint4& vector_in(Stage& stage, int row, int part) const {
    return reinterpret_cast<uint4*>(stage.weights[row])[part * kWarpSize + lane_];
  }

#if __CUDA_ARCH__ >= 800

  __device__ __forceinline__ void fill(const StageSource& source, const StagePlaces& places) {
    ring_.wait_for_last(lane_);
    if (!ring_.is_empty(program_)) {
      prefetch(source);
      ring_.wait_until_empty(program_);
    }
    Stage& stage = item_at<Stage>(ring_.stage());
    const int bulk_bytes = start_copies(source, stage);
    source.for_each_scale(program_, lane_, [&](int row, int part, const uint32_t* from, bool exists) {
      copy_async(stage.scales[row] + part * kWarpSize + lane_, from, exists);
    });
    if (lane_ == 0) stage.places = places;
    if (!is_coded(program_.format) && source.columns < program_.piece_columns) {
      source.for_each_vector(lane_, [&](int row, int part, const char*, bool exists) {
        if (!exists) vector_in(stage, row, part) = {};
      });
#if __CUDA_ARCH__ == 900
      // TMA will write there on a later lap.
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    ring_.commit(program_, lane_, bulk_bytes);
  }

  // Returns the bytes that it has left to TMA.
  __device__ __forceinline__ int start_copies(const StageSource& source, Stage& stage) const {
    const auto copy = [&](int row, int part, const char* from, bool exists) {
      if (!exists) return;
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                   :
                   : "r"(shared_address(&vector_in(stage, row, part))), "l"(from)
                   : "memory");
    };
    if (is_column_major(program_.format)) {
      source.for_each_vector(lane_, copy);
      return 0;
    }
#if __CUDA_ARCH__ == 900
    // Weights are read once, so they are the first to leave the L2 cache.
    uint64_t policy = 0;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    // Under this condition the compiler issues a copy directly. Otherwise it loops over lanes, at 100 cycles a copy.
    uint32_t is_elected = 0;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
    if (is_elected != 0) {
#pragma unroll
      for (int row = 0; row < kStageRows; ++row) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
            :
            : "r"(shared_address(stage.weights[row])), "l"(source.start - 16 * lane_ + row * source.row_stride),
              "r"(source.row_bytes), "r"(ring_.filled_barrier()), "l"(policy)
            : "memory");
      }
    }
    return kStageRows * source.row_bytes;
#else
    // Restated, so that the quarters' offsets fold into the instructions.
    StageSource rows = source;
    rows.quarter_stride = StageSource::kQuarterBytes;
    rows.rows = kStageRows;
    rows.for_each_vector(lane_, copy);
    return 0;
#endif
  }

  // A stage that finds the ring full waits in the L2 cache.
  __device__ __forceinline__ void prefetch(const StageSource& source) const {
    if (is_column_major(program_.format)) return;
    const char* row = source.start - 16 * lane_ + lane_ / 4 * source.row_stride;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int byte = (4 * part + lane_ % 4) * kLineBytes;
      if (byte < source.row_bytes) prefetch_to_l2(row + byte);
    }
  }

#else

  __device__ __forceinline__ void fill(const StageSource& source, const StagePlaces& places) {
    uint4 vectors[kStageRows][StageSource::kQuarters];
    uint32_t scales[kStageRows][StageSource::kScaleParts] = {};
    source.for_each_scale(program_, lane_, [&](int row, int part, const uint32_t* from, bool exists) {
      if (exists) scales[row][part] = __ldg(from);
    });
    source.for_each_vector(lane_, [&](int row, int part, const char* from, bool exists) {
      vectors[row][part] = load_streaming<uint4>(exists, from);
    });
    ring_.wait_until_empty(program_);
    Stage& stage = item_at<Stage>(ring_.stage());
    if (lane_ == 0) stage.places = places;
    source.for_each_scale(program_, lane_, [&](int row, int part, const uint32_t*, bool) {
      stage.scales[row][part * kWarpSize + lane_] = scales[row][part];
    });
    source.for_each_vector(
        lane_, [&](int row, int part, const char*, bool) { vector_in(stage, row, part) = vectors[row][part]; });
    ring_.commit(program_, lane_, 0);
  }

#endif

  const Program& program_;
  int lane_;
  int skipped_;  // the other producers' stages before its next, from the start of a piece
  Ring ring_;
};

}  // namespace opsmith::inference::resident
