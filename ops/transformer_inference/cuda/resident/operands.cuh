// How a slice of 128 columns meets the tensor cores. The weights are the A operand: 8 rows' first 64 columns above
// their last 64. The inputs are the B operand, whose 8 columns are 2 tokens x 2 halves x 2 parts (leading bits,
// remainder):
//
//                             token 0          token 1
//                         half 0   half 1  half 0   half 1
//   rows g, first half  |  t = 0 |       |  t = 2 |       |     Lane 4g + t gets one sum: of row g, token t / 2 and
//   rows g, last half   |        | t = 1 |        | t = 3 |     half t % 2. So it needs one scale for a group of 64.
//
// A half takes four MMAs, for which lane t of a row brings two cells of 8 inputs. Which columns those are follows from
// how the weights are stored (weights.cuh), and the inputs are laid to match.
#pragma once

#include "cuda/resident/program.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference::resident {

// One token's slice of the inputs, in shared memory.
struct TokenSlice {
  struct alignas(16) Half {
    float unscale;  // undoes the scaling into float16's range, of the inputs and of codes
    float sum;      // of the inputs, for the zero points
    float sums[2];  // of the first 32 and of the last
  };

  union {
    uint4 cells[32];
    float floats[kSliceColumns];  // where there are no tensor cores for the weights
  };
  Half halves[2];

  // Swizzled, so that neither stores nor loads have bank conflicts.
  __device__ __forceinline__ static int cell_of(int half, int part, int cell, int t) {
    return 16 * half + 8 * part + 4 * (cell ^ part) + (t ^ half);
  }
};

static_assert(sizeof(TokenSlice) == kSliceBytes);

// The one-instruction reduction is not even declared before sm_80.
__device__ __forceinline__ Float16Range range_of_slice(const Quad& x) {
#if __CUDA_ARCH__ >= 800
  const uint32_t largest = __reduce_max_sync(kAllLanes, __float_as_uint(x.largest_magnitude()));
#else
  const uint32_t largest = reduce_lanes(__float_as_uint(x.largest_magnitude()), Max{});
#endif
  return Float16Range::for_magnitude(__uint_as_float(largest));
}

// In these, a whole warp stores slices, each lane from four neighbouring inputs. Slices from `count` on are left out.
template <int Count>
struct SliceWriter {
  TokenSlice* first;
  int stride;
  int count;
  int lane;

  __device__ __forceinline__ void store_floats(const Quad* x) const {
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      if (index < count) store_quad<true>({first[index * stride].floats}, 4 * lane, 4, x[index]);
    }
  }

  // Beside 16-bit weights, word w of lane t's cells has columns 8w + 2t and 8w + 2t + 1.
  template <class Operand>
  __device__ __forceinline__ void store_pairs(const Quad* x) const {
    const int word = lane % 16 / 2;
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      Float16Range range;
      if constexpr (std::is_same_v<Operand, Float16>) range = range_of_slice(x[index]);
      const uint4 parts = split<Operand>(x[index], range.scale);
      TokenSlice& slice = first[index * stride];
      const auto put = [&](int pair, int part, uint32_t value) {
        uint4& cell = slice.cells[TokenSlice::cell_of(lane / 16, part, word / 4, lane % 2 * 2 + pair)];
        if (index < count) reinterpret_cast<uint32_t*>(&cell)[word % 4] = value;
      };
      put(0, 0, parts.x);
      put(0, 1, parts.y);
      put(1, 0, parts.z);
      put(1, 1, parts.w);
      if (std::is_same_v<Operand, Float16> && index < count && lane < 2) slice.halves[lane].unscale = range.unscale;
    }
  }

  // Beside codes, a cell interleaves two lanes' inputs. They swap parts, and each stores one part's cell.
  __device__ __forceinline__ void store_for_codes(const Quad* x, Format format) const {
    const bool has_bytes = format == Format::kInt8 || format == Format::kFp8;
    const bool is_fp6 = format == Format::kFp6;
    const int partner = has_bytes ? 4 : 1;
    const bool is_second = (lane & partner) != 0;
    const int t = (has_bytes ? lane : is_fp6 ? lane / 4 : lane / 2) % 4;
    const int cell = TokenSlice::cell_of(lane / 16, is_second, (is_fp6 ? lane / 2 : lane / 8) % 2, t);
    // What weights.cuh leaves the codes too small by, and int4's odd columns too large.
    const float unit = is_fp6 ? 0x1p12F : format == Format::kFp8 ? 0x1p8F : 0x1p24F;
    const float odd_scale = format <= Format::kInt4 ? 0x1p-4F : 1.0F;
    const unsigned low_halves = is_second ? 0x1054 : 0x5410;
    const unsigned high_halves = low_halves + 0x2222;
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const auto& [a, b, c, d] = x[index].at;
      const Float16Range range = range_of_slice(x[index]);
      const float sum = reduce_lanes(x[index].sum(), Sum{}, 1, 8);
      const float next_sum = __shfl_xor_sync(kAllLanes, sum, 8);
      const uint4 parts = split<Float16>({a, b * odd_scale, c, d * odd_scale}, range.scale);
      const uint2 own = is_second ? uint2{parts.y, parts.w} : uint2{parts.x, parts.z};
      const uint2 other{__shfl_xor_sync(kAllLanes, is_second ? parts.x : parts.y, partner),
                        __shfl_xor_sync(kAllLanes, is_second ? parts.z : parts.w, partner)};
      TokenSlice& slice = first[index * stride];
      const uint4 words{__byte_perm(own.x, other.x, low_halves), __byte_perm(own.x, other.x, high_halves),
                        __byte_perm(own.y, other.y, low_halves), __byte_perm(own.y, other.y, high_halves)};
      if (index < count) slice.cells[cell] = words;
      if (index < count && lane % 16 == 0)
        slice.halves[lane / 16] = {range.unscale * unit, sum + next_sum, {sum, next_sum}};
    }
  }

  __device__ __forceinline__ void store(const Quad* x, const Program& program) const {
    if (is_coded(program.format)) return store_for_codes(x, program.format);
    if (program.operand == Type::kFloat16) return store_pairs<Float16>(x);
#if __CUDA_ARCH__ >= 800
    if (program.operand == Type::kBfloat16) return store_pairs<Bfloat16>(x);
#endif
    store_floats(x);
  }
};

}  // namespace opsmith::inference::resident
