// A panel of weights, from shared memory into the A operand of mma.sync or wgmma.
//
// A k-tile of a panel is 64 lines as memory has them: rows, or a column-major matrix's columns. Lines of codes follow
// one another. Lines of floats are cut into pieces of 128 bytes and swizzled, as TMA does it.
#pragma once

#include "common/warp_gemm.cuh"
#include "cuda/gemm/problem.cuh"
#include "cuda/weight_codec.cuh"

namespace opsmith::inference::gemm {

using PanelTile = SharedTile<Float16, kPanelRows, kTileColumns>;

inline constexpr int kKSteps = kTileColumns / 16;  // instructions along a k-tile

__device__ __forceinline__ unsigned swizzled(unsigned line, unsigned byte) {
  return byte / 128 * kPanelBytes + line * 128 + (byte % 128 ^ line % 8 * 16);
}

// The instruction leaves the order of a k-tile's columns free, so long as both operands agree. Lane t of a quad decodes
// the codes of columns 16t to 16t + 15, as two octets, and the prologue lays the inputs to match: this is where the
// k-tile's octet number `octet` has its elements `pair` and `pair` + 4.
__device__ __forceinline__ int place_beside_codes(int octet, int pair) {
  return octet % 2 * 32 + pair * 8 + octet / 2 * 2;
}

// One instruction's operand of 16-bit weights, as they are.
__device__ __forceinline__ uint4 load_weights(const char* panel, int row, int step, bool column_major) {
  const int lane = lane_index();
  const int first =
      column_major ? swizzled(lane / 16 * 8 + lane % 8, 2 * (row + (lane & 8))) : swizzled(row + lane % 16, lane & 16);
  const char* from = panel + (column_major ? first + step * 16 * 128 : first ^ step * 32);
  return column_major ? load_matrices<true>(from) : load_matrices<false>(from);
}

// float32, beside the ways of storing weights that the GEMV's tensor cores also take.
struct Float32Storage {
  static constexpr bool kCoded = false;
  static constexpr int kBits = 32;
};

template <class Body>
__device__ __forceinline__ void with_any_storage(const Linear& linear, Body body) {
  if (!linear.coded() && linear.weight.type == Type::kFloat32) return body(Float32Storage{});
  with_storage(linear.coding, linear.weight.type, body);
}

// The scales of a lane's two rows of codes, for one k-tile after another, each fetched a k-tile early.
class GroupScales {
 public:
  // `row` is the warp's first, in the matrix.
  __device__ __forceinline__ GroupScales(const Linear& linear, int row, int k_tile)
      : k_tile_(k_tile), groups_(linear.coded() ? static_cast<int>(linear.groups()) : 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(row + 8 * half + lane_index() / 4, static_cast<int>(linear.rows) - 1);
      rows_[half] = linear.scales + int64_t{own} * groups_;
      asm("" : "+l"(rows_[half]));  // or the compiler works it out again for each k-tile
    }
    fetch();
  }

  __device__ __forceinline__ float2 take() {
    const float2 taken = next_;
    ++k_tile_;
    fetch();
    return taken;
  }

 private:
  __device__ __forceinline__ void fetch() {
    const unsigned group = k_tile_ / (kGroupColumns / kTileColumns);
    if (group < groups_) next_ = {__ldg(rows_[0] + group), __ldg(rows_[1] + group)};
  }

  const float* rows_[2];
  unsigned k_tile_;
  unsigned groups_;
  float2 next_{1, 1};
};

// A warp's 16 rows of a k-tile. Lane 4g + t has its share of rows g and g + 8.
struct WeightFragment {
  uint4 leading[kKSteps];
  uint4 remainder[kKSteps];  // of float32 weights only
  float scales[2];           // what the two rows' sums are multiplied by

  // Any weights, as float16 numbers and a scale. Codes are exact. bfloat16 and float32 are scaled into float16's range,
  // and float32 is split in two.
  template <class Stored>
  __device__ __forceinline__ void decode(const char* panel, int row, bool column_major, GroupScales& group_scales) {
    if constexpr (Stored::kCoded) {
      decode_codes<Stored>(panel, row, group_scales.take());
    } else if constexpr (Stored::kBits == 32) {
      Quad values[2][kKSteps];
      load_floats(panel, row + lane_index() / 4, column_major, values);
      rescale<true>(values);
    } else {
#pragma unroll
      for (int step = 0; step < kKSteps; ++step) leading[step] = load_weights(panel, row, step, column_major);
      scales[0] = scales[1] = 1;
      if constexpr (std::is_same_v<typename Stored::Operand, Bfloat16>) convert_bfloat16();
    }
  }

 private:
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

  template <class Stored>
  __device__ __forceinline__ void decode_codes(const char* panel, int row, float2 group_scales) {
    constexpr int kWords = Stored::kBits / 2;  // of a lane's 16 codes
    using Words = std::conditional_t<kWords == 2, uint2, std::conditional_t<kWords == 3, uint3, uint4>>;
    typename Stored::Share shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Words words = reinterpret_cast<const Words*>(panel)[(row + 8 * half) * 4 + lane_index()];
      memcpy(shares[half].words, &words, sizeof words);
      scales[half] = (half == 0 ? group_scales.x : group_scales.y) * Stored::kUnit;
    }
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const uint4 upper = shares[0].octet(octet);
      const uint4 lower = shares[1].octet(octet);
      leading[2 * octet] = {upper.x, lower.x, upper.y, lower.y};
      leading[2 * octet + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
  }

  __device__ __forceinline__ static void load_floats(const char* panel, int own_row, bool column_major,
                                                     Quad (&values)[2][kKSteps]) {
    const auto for_each_pair = [&](auto load_pair) {
#pragma unroll
      for (int pair = 0; pair < 4 * kKSteps; ++pair) {
        const float2 loaded = load_pair(own_row + pair % 2 * 8, pair / 2 * 8 + lane_index() % 4 * 2);
        values[pair % 2][pair / 4].at[pair & 2] = loaded.x;
        values[pair % 2][pair / 4].at[(pair & 2) + 1] = loaded.y;
      }
    };
    const auto at = [&](int line, int element) {
      return reinterpret_cast<const float*>(panel + swizzled(line, 4 * element));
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
};

}  // namespace opsmith::inference::gemm
