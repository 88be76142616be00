// The GEMV's prologue: norms a token's inputs and turns them into the 16-bit numbers that tensor cores take.
//
// A thread takes 8 neighbouring columns, and rounds them or splits them into a leading part and a remainder. In float16
// each span is scaled by a power of two, so that none overflows. An RMSNorm's factor is left to the epilogue, since it
// needs the whole row, so only a LayerNorm takes a pass of its own.
#pragma once

#include "common/warp.cuh"
#include "cuda/gemv/tiling.hpp"
#include "cuda/row_moments.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference::gemv {

// Eight floats of any type. They are widened only at their use, so that many loads are in flight together.
struct Octet {
  Quad halves[2];

  // Zeros unless `valid`.
  __device__ __forceinline__ static Octet load(const float* from, bool valid) {
    return {load_quad_if(valid, from), load_quad_if(valid, from + 4)};
  }
  __device__ __forceinline__ static Octet load(Floats from, int column, bool valid) {
    const bool is_wide = from.type == Type::kFloat32;
    const auto* words = reinterpret_cast<const float*>(from.as<char>() + column * (is_wide ? 4 : 2));
    return {load_quad_if(valid, words), load_quad_if(valid && is_wide, words + 4)};
  }

  __device__ __forceinline__ float& operator[](int index) { return halves[index / 4].at[index % 4]; }

  // Calls body(index, value), if these bits are of that type.
  template <class Body>
  __device__ __forceinline__ void for_each(Type type, Body body) const {
    with_element(type, [&](auto element) {
      Packet<decltype(element), 8> packet;
      memcpy(&packet, halves, sizeof packet);
#pragma unroll
      for (int index = 0; index < 8; ++index) body(index, packet[index]);
    });
  }

  // Leaves the remainders.
  template <class Operand>
  __device__ __forceinline__ uint4 take_rounded() {
    uint32_t pairs[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      pairs[pair] = pack<Operand>((*this)[2 * pair], (*this)[2 * pair + 1]);
      const float2 taken = unpack<Operand>(pairs[pair]);
      (*this)[2 * pair] -= taken.x;
      (*this)[2 * pair + 1] -= taken.y;
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

struct Prologue {
  const float* x = nullptr;  // [tokens, columns]
  Norm norm;
  int columns = 0;
  int parts = 1;
  Type operand = Type::kFloat16;
  // Whether each input is paired with the one four columns on, as a code is, which spares the consumers that work.
  bool pairs_as_codes = false;

  __device__ __forceinline__ bool defers_norm() const { return norm.weight && !norm.centres(); }

  // A norm's weights are read once a step, so they are not in the cache.
  __device__ __forceinline__ void prefetch_constants(int thread, int threads) const {
#pragma unroll 1
    for (int column = thread * 16; norm.weight && column < columns; column += threads * 16) {
      prefetch_to_l2((norm.weight + column).data);
      if (norm.centres()) prefetch_to_l2((norm.bias + column).data);
    }
  }

  __device__ __forceinline__ Octet load_weights(int column) const {
    return norm.weight ? Octet::load(norm.weight, column, column < columns) : Octet{};
  }

  // A LayerNorm's pass, in which every warp reads the whole row for itself.
  __device__ __forceinline__ Moments moments_of(const float* row) const {
    if (!norm.centres()) return {0, 1};
    constexpr int kTogether = 8;
    MomentSums sums(row, columns);
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize * 4; first < columns; first += kTogether * kWarpSize * 4) {
      Quad quads[kTogether];
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const int column = first + index * kWarpSize * 4;
        quads[index] = load_quad_if(column < columns, row + column);
      }
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        if (first + index * kWarpSize * 4 < columns) sums.add(quads[index], 4);
      }
    }
    return sums.of_warp(norm);
  }

  // Whole warps call it, with zeros past the row's end. `span` is where the column's span of the token's first line
  // goes, if it lies before `end`. Returns the sum of the squares.
  __device__ __forceinline__ float convert(Octet x, const Octet& weights, const Moments& moments, int column, int end,
                                           char* span, int pitch) const {
    const bool wanted = column < end;
    const float squares = x.halves[0].dot(x.halves[0]) + x.halves[1].dot(x.halves[1]);
    if (norm.weight) {
      weights.for_each(norm.weight.type, [&](int index, float weight) {
        x[index] = (x[index] - moments.mean) * (moments.scale * (norm.offset + weight));
      });
      if (norm.centres()) {
        Octet::load(norm.bias, column, column < columns).for_each(norm.bias.type, [&](int index, float bias) {
          x[index] += bias;
        });
      }
    }
    if (pairs_as_codes) x = {{{{x[0], x[4], x[1], x[5]}}, {{x[2], x[6], x[3], x[7]}}}};
    const int octet = threadIdx.x % (kSpanColumns / 8);
    const auto store = [&]<class Operand>(Operand) {
      *reinterpret_cast<uint4*>(span + 16 * octet) = x.take_rounded<Operand>();
      if (parts == 2) *reinterpret_cast<uint4*>(span + pitch + 16 * octet) = x.take_rounded<Operand>();
    };
    if (operand == Type::kBfloat16) {
      if (wanted) store(Bfloat16{});
      return wanted ? squares : 0.0F;
    }
    const Float16Range range = Float16Range::for_magnitude(reduce_lanes(
        fmaxf(x.halves[0].largest_magnitude(), x.halves[1].largest_magnitude()), Max{}, 1, kSpanColumns / 8));
    if (!wanted) return 0;
#pragma unroll
    for (int index = 0; index < 8; ++index) x[index] *= range.scale;
    store(Float16{});
    if (octet < parts) *reinterpret_cast<float*>(span + octet * pitch + kPlainSpanBytes) = range.unscale;
    return squares;
  }
};

}  // namespace opsmith::inference::gemv
