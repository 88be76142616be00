// The consumers' part of one of a layer's four products: W norm(x), for the rows that a block owns. The warps split the
// columns, and leave their sums to the epilogue.
#pragma once

#include "cuda/resident/inputs.cuh"
#include "cuda/resident/multiply.cuh"

namespace opsmith::inference::resident {

// Before sm_90, holding weights while the input comes would spill registers.
#if __CUDA_ARCH__ >= 900
inline constexpr bool kTakesWeightsFirst = true;
#else
inline constexpr bool kTakesWeightsFirst = false;
#endif

__device__ __forceinline__ void run_product(const Program& program, const Thread& thread, const LaneOffsets& offsets,
                                            int layer, int phase, Ring& ring) {
  const PhaseShape& shape = program.shapes[phase];
#pragma unroll 1
  for (int first_band = 0; first_band < shape.own_bands(); first_band += shape.pass_bands) {
    const int bands = min(shape.pass_bands, shape.own_bands() - first_band);
    int piece = 0;
#pragma unroll 1
    do {
      int left = bands * min(shape.chunk_pieces, shape.pieces - piece);
      if (piece > 0) {
        synchronize(kThreads);
        ring.after_barrier();
      }
      HeldSlice held[kHeldSlices];
      const auto take = [&](auto format) { take_stages<decltype(format)::value>(held, program, offsets, left, ring); };
      if constexpr (kTakesWeightsFirst) with_format(program.format, take);
      // Later passes find a whole input still there.
      if (first_band == 0 || shape.chunk_pieces < shape.pieces) {
        const int end = min(shape.columns, (piece + shape.chunk_pieces) * program.piece_columns);
        receive(program, thread, {layer, phase, piece * program.piece_columns, end, first_band == 0});
      }
      if constexpr (!kTakesWeightsFirst) with_format(program.format, take);
      program.barrier.sync();
      with_format(program.format, [&](auto format) {
#pragma unroll 1
        while (true) {
          multiply_slices<decltype(format)::value>(held, program, offsets, thread.lane);
          if (left <= 0) return;
          take(format);
        }
      });
      piece += shape.chunk_pieces;
    } while (piece < shape.pieces);
    program.barrier.sync();
    ring.after_barrier();
  }
}

}  // namespace opsmith::inference::resident
