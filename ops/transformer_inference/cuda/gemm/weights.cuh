// A warp's 16 rows of a k-tile, from shared memory into the A operand of mma.sync or wgmma.
//
// A k-tile of a panel is 64 swizzled lines as memory has them: rows, or a column-major matrix's columns. Lines of
// float32 are cut in two, and their second halves follow all the first.
#pragma once

#include "cuda/gemm/codes.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference::gemm {

inline constexpr int kKSteps = kTileColumns / 16;  // instructions along a k-tile

// Lane 4g + t has its share of rows g and g + 8.
using WeightFragment = uint4[kKSteps];

// The words of those two rows' groups, for each half of the k-tile.
struct GroupWords {
  uint32_t at[2][2];  // [row, half]
};

// One instruction's 16-bit weights, as they are.
__device__ __forceinline__ uint4 load_weights(const char* panel, int row, int step, bool column_major,
                                              int lane = lane_index()) {
  if (column_major)
    return load_matrices<true>(panel + swizzled(lane / 16 * 8 + lane % 8, 2 * (row + (lane & 8))) +
                               step * 16 * kLineBytes);
  return load_matrices<false>(panel + row * kLineBytes + (swizzled(lane % 16, lane & 16) ^ step * 32));
}

__device__ __forceinline__ void set_half(WeightFragment& weights, int half, const uint32_t (&upper)[4],
                                         const uint32_t (&lower)[4]) {
  weights[2 * half] = {upper[0], lower[0], upper[1], lower[1]};
  weights[2 * half + 1] = {upper[2], lower[2], upper[3], lower[3]};
}

// Half a k-tile of codes, as weights that are rounded to the model's type.
template <Coding Codes, class Operand>
__device__ __forceinline__ void decode_half(WeightFragment& weights, const char* panel, int row, int half,
                                            const GroupWords& groups, uint32_t zero_point_mask) {
  using Share = CodeShare<Codes, std::conditional_t<Codes == Coding::kInt4, Operand, Float16>>;
  const auto decoded = [&](int which) {
    const uint32_t group = groups.at[which][half];
    const char* rows = panel + (row + 8 * which) * 8 * bits_of(Codes);
    if constexpr (Codes == Coding::kInt8 && std::is_same_v<Operand, Bfloat16>)
      return Share::int8_in_bfloat16(rows, lane_index(), half, group, zero_point_mask);
    Share share(rows, lane_index(), half, Share::zeros_of(group, zero_point_mask));
    share.template multiply<Operand>(Share::scale_of(group, zero_point_mask));
    return share;
  };
  set_half(weights, half, decoded(0).pairs, decoded(1).pairs);
}

// An int4 group's word, made ready for decode_int4_half: its zeros and its scale, as 16 bits each.
template <class Operand>
__device__ __forceinline__ uint32_t ready_int4_word(uint32_t group, uint32_t zero_point_mask) {
  using Share = CodeShare<Coding::kInt4, Operand>;
  return pack<Operand>(0, Share::scale_of(group, zero_point_mask)) | (Share::zeros_of(group, zero_point_mask) & 0xffff);
}

template <class Operand>
__device__ __forceinline__ void decode_int4_half(WeightFragment& weights, const char* panel, int row, int half,
                                                 const GroupWords& ready) {
  const auto decoded = [&](int which) {
    uint32_t zeros;
    uint32_t scales;
    // These cost nothing, since the arithmetic can take either half of a register twice.
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
        : "=r"(zeros), "=r"(scales)
        : "r"(ready.at[which][half]));
    CodeShare<Coding::kInt4, Operand> share(panel + (row + 8 * which) * kTileColumns / 2, lane_index(), half, zeros);
    share.multiply_pairs(scales);
    return share;
  };
  set_half(weights, half, decoded(0).pairs, decoded(1).pairs);
}

// A whole k-tile of any codes but int4, which has main loops of its own.
template <class Operand>
__device__ __forceinline__ void decode_wide_codes(WeightFragment& weights, const Linear& linear, const char* panel,
                                                  int row, const GroupWords& groups) {
  with_wide_coding(linear.coding, [&](auto codes) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      decode_half<codes.value, Operand>(weights, panel, row, half, groups, linear.zero_point_mask());
  });
}

// Any weights, as float16 numbers and a scale for each row. Codes are exact. bfloat16 and float32 are scaled into
// float16's range, and float32 is split in two.
class ScaledWeights {
 public:
  WeightFragment leading;
  WeightFragment remainder = {};  // of float32 weights only
  float scales[2];                // what the two rows' sums are multiplied by

  // A k-tile with two groups is multiplied twice, each time with zeros for the other's codes.
  __device__ __forceinline__ static int passes(const Linear& linear) {
    return linear.coded() && linear.group_columns() < kTileColumns ? 2 : 1;
  }

  __device__ __forceinline__ void from_codes(const Linear& linear, const char* panel, int row, const GroupWords& groups,
                                             int pass) {
    if (linear.coding == Coding::kInt4) {
      decode_codes<Coding::kInt4>(linear, panel, row, groups, pass);
    } else {
      with_wide_coding(linear.coding, [&](auto codes) { decode_codes<codes.value>(linear, panel, row, groups, pass); });
    }
#pragma unroll
    for (int step = 0; step < kKSteps; ++step) {
      if (passes(linear) == 2 && step / 2 != pass) leading[step] = {};
    }
  }

  __device__ __forceinline__ void from_floats(const Linear& linear, const char* panel, int row) {
    if (linear.weight.type == Type::kFloat32) {
      Quad values[2][kKSteps];
      load_floats(panel, row + lane_ / 4, linear.column_major, values);
      rescale<true>(values);
    } else {
#pragma unroll
      for (int step = 0; step < kKSteps; ++step)
        leading[step] = load_weights(panel, row, step, linear.column_major, lane_);
      scales[0] = scales[1] = 1;
      if (linear.weight.type == Type::kBfloat16) convert_bfloat16();
    }
  }

 private:
  template <Coding Codes>
  __device__ __forceinline__ void decode_codes(const Linear& linear, const char* panel, int row,
                                               const GroupWords& groups, int pass) {
    const uint32_t mask = linear.zero_point_mask();
    const uint32_t words[] = {pass == 0 ? groups.at[0][0] : groups.at[0][1],
                              pass == 0 ? groups.at[1][0] : groups.at[1][1]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto share = [&](int which) {
        return CodeShare<Codes>(panel + (row + 8 * which) * 8 * bits_of(Codes), lane_, half,
                                CodeShare<Codes>::zeros_of(words[which], mask));
      };
      set_half(leading, half, share(0).pairs, share(1).pairs);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) scales[which] = CodeShare<Codes>::scale_of(words[which], mask);
  }

  __device__ __forceinline__ void convert_bfloat16() {
    Quad values[2][kKSteps];
    const auto widened = [](uint32_t first, uint32_t second) {
      const float2 low = unpack<Bfloat16>(first);
      const float2 high = unpack<Bfloat16>(second);
      return Quad{low.x, low.y, high.x, high.y};
    };
#pragma unroll
    for (int step = 0; step < kKSteps; ++step) {
      values[0][step] = widened(leading[step].x, leading[step].z);
      values[1][step] = widened(leading[step].y, leading[step].w);
    }
    rescale<false>(values);
  }

  __device__ __forceinline__ void load_floats(const char* panel, int own_row, bool column_major,
                                              Quad (&values)[2][kKSteps]) const {
    const auto for_each_pair = [&](auto load_pair) {
#pragma unroll
      for (int pair = 0; pair < 4 * kKSteps; ++pair) {
        const float2 loaded = load_pair(own_row + pair % 2 * 8, pair / 2 * 8 + lane_ % 4 * 2);
        values[pair % 2][pair / 4].at[pair & 2] = loaded.x;
        values[pair % 2][pair / 4].at[(pair & 2) + 1] = loaded.y;
      }
    };
    const auto at = [&](unsigned line, unsigned element) {
      return reinterpret_cast<const float*>(panel + element / 32 * kPanelBytes + swizzled(line, element % 32 * 4));
    };
    if (column_major) {
      for_each_pair([&](int row, int column) { return float2{*at(column, row), *at(column + 1, row)}; });
    } else {
      for_each_pair([&](int row, int column) { return *reinterpret_cast<const float2*>(at(row, column)); });
    }
  }

  template <bool HasRemainder>
  __device__ __forceinline__ void rescale(const Quad (&values)[2][kKSteps]) {
    Float16Range ranges[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0;
#pragma unroll
      for (const Quad& quad : values[half]) largest = fmaxf(largest, quad.largest_magnitude());
      ranges[half] = Float16Range::for_magnitude(reduce_row(largest, Max{}));
      scales[half] = ranges[half].unscale;
    }
#pragma unroll
    for (int step = 0; step < kKSteps; ++step) {
      const uint4 upper = split<Float16>(values[0][step], ranges[0].scale);
      const uint4 lower = split<Float16>(values[1][step], ranges[1].scale);
      leading[step] = {upper.x, lower.x, upper.z, lower.z};
      if constexpr (HasRemainder) remainder[step] = {upper.y, lower.y, upper.w, lower.w};
    }
  }

  // The compiler would otherwise keep the addresses for every kind of weights in registers.
  unsigned lane_ = opaque(lane_index()) & 31;
};

}  // namespace opsmith::inference::gemm
