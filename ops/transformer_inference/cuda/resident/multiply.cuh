// A warp multiplies its held slices by two tokens at a time, and adds the results to its own sums in shared memory.
// With two warps to a scheduler, every instruction here is on a step's critical path, so the slices share no branches.
#pragma once

#include "cuda/resident/weights.cuh"

namespace opsmith::inference::resident {

// Each product returns the lane's sum as operands.cuh lays it out. Without a second token, its sums mean nothing.
struct TokenPair {
  const Program& program;
  const LaneOffsets& offsets;
  int lane;
  int first;

  struct Inputs {
    uint4 cells[2];
    float unscale;
  };

  template <class Operand>
  __device__ __forceinline__ Inputs inputs_of(const HeldSlice& held) const {
    const auto cell = [&](int index) {
      return load_matrices<false>(&item_at<char>(slices(held) + offsets.inputs[index]));
    };
    return {{cell(0), cell(1)}, std::is_same_v<Operand, Float16> ? own_half(held).unscale : 1.0F};
  }

  template <class Operand>
  __device__ __forceinline__ float times_16_bit(const HeldSlice& held, const Inputs& x) const {
    float4 sums{};
#pragma unroll
    for (int cell = 0; cell < 2; ++cell) accumulate<Operand>(sums, held, cell, x.cells[cell]);
    return own_sum(sums) * x.unscale;
  }

  // Σ (code - zero point) · x · scale = (Σ code · x - zero point · Σ x) · scale, for each group.
  template <int Groups>
  __device__ __forceinline__ float times_codes(const HeldSlice& held) const {
    const TokenSlice::Half half = own_half(held);
    float total = 0;
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      float4 sums{};
#pragma unroll
      for (int cell = group; cell < 2; cell += Groups)
        accumulate<Float16>(sums, held, cell, load_if_needed(slices(held) + offsets.inputs[cell]));
      const uint32_t word = held.scales[group];
      // 2^23 has a last place of 1, so an integer in its low bits adds to it.
      const float zero =
          __uint_as_float(masked_xor(word, program.zero_point_mask, 0x4b000000 | program.code_offset)) - 0x1p23F;
      total += (own_sum(sums) * half.unscale - zero * (Groups == 1 ? half.sum : half.sums[group])) *
               __uint_as_float(word & ~program.zero_point_mask);
    }
    return total;
  }

  // The lanes of a row share its 64 columns, and the result's halves are just two parts of the sum.
  __device__ __forceinline__ float times_float32(const HeldSlice& held) const {
    float sums[2] = {};
#pragma unroll
    for (int token = 0; token < 2; ++token) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const uint32_t x = slices(held) + offsets.inputs[index % 2] + index / 2 * 128 + token * kSliceBytes;
        sums[token] += load_quad<true>(&item_at<float>(x), 4).dot(reinterpret_bits<Quad>(held.operands[index]));
      }
    }
    return sum_one_each(sums, 2, 4);
  }

  // What the MMA would give, where there is none for bfloat16.
  __device__ __forceinline__ float times_widened(const HeldSlice& held) const {
    float sums[4] = {};
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int half = index % 2;
#pragma unroll
      for (int word = 0; word < 8; ++word) {
        const auto& [a0, a1, a2, a3] = held.operands[word / 2];
        const float2 weights = unpack<Bfloat16>(word % 2 == 0 ? (half == 0 ? a0 : a1) : (half == 0 ? a2 : a3));
        const float2 x = item_at<float2>(slices(held) + offsets.inputs[half] + index / 2 * kSliceBytes + 32 * word);
        sums[index] = fmaf(weights.y, x.y, fmaf(weights.x, x.x, sums[index]));
      }
    }
    return sum_one_each(sums, 1, 4);
  }

  __device__ __forceinline__ uint32_t slices(const HeldSlice& held) const { return held.inputs + first * kSliceBytes; }
  __device__ __forceinline__ const TokenSlice::Half& own_half(const HeldSlice& held) const {
    return item_at<TokenSlice::Half>(slices(held) + offsets.half);
  }
  __device__ __forceinline__ float own_sum(const float4& sums) const {
    return lane % 2 == 0 ? sums.x + sums.y : sums.z + sums.w;
  }

  // Codes are limited by shared memory's bandwidth, so lanes with no token stay out.
  __device__ __forceinline__ uint4 load_if_needed(uint32_t address) const {
    uint4 x{};
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %5, %6; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "r"(address), "r"(first + lane / 16), "r"(program.tokens));
    return x;
  }

  template <class Operand>
  __device__ __forceinline__ static void accumulate(float4& sums, const HeldSlice& held, int cell, const uint4& x) {
    multiply_add<Operand>(sums, held.operands[2 * cell], x.x, x.y);
    multiply_add<Operand>(sums, held.operands[2 * cell + 1], x.z, x.w);
  }
};

// product(pair, slice) gives a lane's sum. The slices of one stage have the same rows.
template <Format F, class Product>
__device__ __forceinline__ void add_products(const HeldSlice (&held)[kHeldSlices], TokenPair pair, Product product) {
  constexpr int kSlices = stage_slices(F);
  constexpr int kStages = kHeldSlices / kSlices;
  constexpr bool kHas16Rows = band_rows_of(F) == 16;
#pragma unroll 1
  do {
    const bool stores = pair.first + pair.lane / 2 % 2 < pair.program.tokens && (pair.lane % 2 == 0 || kHas16Rows);
    const auto sum_of = [&](int stage) -> float& {
      return item_at<float>(held[stage * kSlices].sums + pair.offsets.sums + pair.first * kSumsBytes);
    };
    float products[kStages];
    float sums[kStages];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      products[stage] = product(pair, held[stage * kSlices]);
#pragma unroll
      for (int index = 1; index < kSlices; ++index) products[stage] += product(pair, held[stage * kSlices + index]);
      sums[stage] = stores ? sum_of(stage) : 0.0F;
    }
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      const float other = __shfl_xor_sync(kAllLanes, products[stage], 1);
#pragma unroll
      for (int earlier = 0; earlier < stage; ++earlier) {
        if (held[earlier * kSlices].sums == held[stage * kSlices].sums) sums[stage] = sums[earlier];
      }
      sums[stage] += kHas16Rows ? products[stage] : products[stage] + other;
    }
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stores) sum_of(stage) = sums[stage];
    }
    pair.first += 2;
  } while (pair.first < pair.program.tokens);
}

template <Format F, class Operand>
__device__ __forceinline__ void add_16_bit_products(const HeldSlice (&held)[kHeldSlices], const TokenPair& first) {
  using Pair = const TokenPair&;
  using Slice = const HeldSlice&;
  if constexpr (std::is_same_v<Operand, Bfloat16> && !kHasBfloat16Mma) {
    add_products<F>(held, first, [](Pair x, Slice w) { return x.times_widened(w); });
  } else if (F == Format::k16Bit && __all_sync(kAllLanes, held[0].inputs == held[kHeldSlices - 1].inputs)) {
    // The slices are of one piece, so their inputs are loaded once.
    TokenPair::Inputs inputs;
    add_products<F>(held, first, [&](Pair x, Slice w) {
      if (&w == held) inputs = x.inputs_of<Operand>(w);
      return x.times_16_bit<Operand>(w, inputs);
    });
  } else {
    add_products<F>(held, first, [](Pair x, Slice w) { return x.times_16_bit<Operand>(w, x.inputs_of<Operand>(w)); });
  }
}

template <Format F>
__device__ __forceinline__ void multiply_slices(const HeldSlice (&held)[kHeldSlices], const Program& program,
                                                const LaneOffsets& offsets, int lane) {
  const TokenPair first{program, offsets, lane, 0};
  if constexpr (is_coded(F)) {
    constexpr int kGroups = F == Format::kWideInt4 ? 1 : 2;
    add_products<F>(held, first, [](const TokenPair& x, const HeldSlice& w) { return x.times_codes<kGroups>(w); });
  } else if constexpr (F == Format::kFloat32 || F == Format::kFloat32Columns) {
    add_products<F>(held, first, [](const TokenPair& x, const HeldSlice& w) { return x.times_float32(w); });
  } else if (program.operand == Type::kFloat16) {
    add_16_bit_products<F, Float16>(held, first);
  } else {
    add_16_bit_products<F, Bfloat16>(held, first);
  }
}

}  // namespace opsmith::inference::resident
