// A streamed GEMV's inputs, from memory into shared memory.
#pragma once

#include "cuda/gemv/streamed/tiling.cuh"

namespace opsmith::inference::streamed {

// One line of a slice, as the instruction's A operand. Its size puts neighbouring lines half the banks apart.
struct LineSlice {
  uint4 operands[8][4];  // by instruction and lane
  float unscales[16];    // the first two are its rows'

  template <class Stored>
  __device__ __forceinline__ uint4& operand(int octet, int which) {
    return operands[2 * Stored::index_of(octet) + which][Stored::lane_of(octet)];
  }
};

struct Octet {
  Quad low;
  Quad high;

  // The four inputs of an octet's first or second instruction.
  template <class Stored>
  __device__ __forceinline__ Quad for_instruction(int which) const {
    if constexpr (!Stored::kCoded) return which == 0 ? low : high;
    return {low.at[2 * which], high.at[2 * which], low.at[2 * which + 1], high.at[2 * which + 1]};
  }

  // Of the slice that half a warp holds.
  template <class Stored>
  __device__ __forceinline__ Float16Range range() const {
    if constexpr (!std::is_same_v<typename Stored::Operand, Float16>) return {};
    return Float16Range::for_magnitude(
        reduce_lanes(fmaxf(low.largest_magnitude(), high.largest_magnitude()), Max{}, 1, kSliceOctets));
  }
};

// Of a norm's weights or biases. Zeros if there are none, or past their end.
__device__ __forceinline__ Octet load_octet(Floats from, int column, int columns) {
  if (!from || column >= columns) return {};
  return with_element(from.type, [&](auto element) {
    const auto packet = Packet<decltype(element), 8>::load(from.as<decltype(element)>() + column);
    return Octet{{packet[0], packet[1], packet[2], packet[3]}, {packet[4], packet[5], packet[6], packet[7]}};
  });
}

template <class Operand>
__device__ __forceinline__ uint32_t rounded_pair(const Quad& quad, int first, const Float16Range& range) {
  return pack<Operand>(quad.at[first] * range.scale, quad.at[first + 1] * range.scale);
}

// Half a warp brings a slice of a line, and a thread always has the same line. An RMSNorm's scale is left to the end,
// since a block may see only a part of each row, so this adds the thread's share to each token's `squares`.
template <class Stored, int Tokens>
__device__ __forceinline__ void bring_chunk(const Projection& job, const Tiling& tiling, const Part& part,
                                            int first_slice, LineSlice* chunk, float (&squares)[2]) {
  using Operand = typename Stored::Operand;
  constexpr int kHalfWarps = kThreads / kSliceOctets;
  const int octet = threadIdx.x % kSliceOctets;
  const int token = tiling.lines.remainder(threadIdx.x / kSliceOctets) * Tokens;
  const int64_t columns = job.matrices.columns();
  const float* row = job.x.as<float>() + (part.first_token + token) * columns;
  const int units = min(tiling.chunk_slices, ceil_div(part.end_column, kSliceColumns) - first_slice)
                    << tiling.lines.shift;
  for (int first = 0; first < units; first += kHalfWarps) {
    const int unit = first + threadIdx.x / kSliceOctets;
    const int column = (first_slice + tiling.lines.quotient(unit)) * kSliceColumns + octet * 8;
    const bool inside = unit < units && column < part.end_column;
    Octet x[Tokens];
#pragma unroll
    for (int index = 0; index < Tokens; ++index) {
      const bool valid = inside && token + index < part.tokens;
      x[index] = {load_quad_if(valid, row + index * columns + column),
                  load_quad_if(valid, row + index * columns + column + 4)};
    }
    if (job.norm.weight) {
      const Octet weight = load_octet(job.norm.weight, column, part.end_column);
#pragma unroll
      for (int index = 0; index < Tokens; ++index) {
        auto& [low, high] = x[index];
        squares[index] += low.dot(low) + high.dot(high);
        low.multiply(weight.low);
        high.multiply(weight.high);
      }
    }
    const Float16Range top = x[0].template range<Stored>();
    const Float16Range bottom = Tokens == 1 ? top : x[Tokens - 1].template range<Stored>();
    if (unit >= units) continue;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Quad upper = x[0].template for_instruction<Stored>(which);
      const Quad lower = x[Tokens - 1].template for_instruction<Stored>(which);
      chunk[unit].operand<Stored>(octet, which) =
          Tokens == 1 ? split<Operand>(upper, top.scale)
                      : uint4{rounded_pair<Operand>(upper, 0, top), rounded_pair<Operand>(lower, 0, bottom),
                              rounded_pair<Operand>(upper, 2, top), rounded_pair<Operand>(lower, 2, bottom)};
    }
    if (octet < 2) chunk[unit].unscales[octet] = (octet == 0 ? top : bottom).unscale * Stored::kUnit;
  }
}

}  // namespace opsmith::inference::streamed
