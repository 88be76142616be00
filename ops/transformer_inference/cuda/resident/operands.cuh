// How a slice of 128 columns meets the tensor cores. The weights are the A operand: 8 rows' first 64 columns above
// their last 64. The inputs are the B operand, whose 8 columns are 2 tokens x 2 halves x 2 parts (leading bits,
// remainder):
//
//                             token 0          token 1
//                         half 0   half 1  half 0   half 1
//   rows g, first half  |  t = 0 |       |  t = 2 |       |     Lane 4g + t gets one sum: of row g, token t / 2 and
//   rows g, last half   |        | t = 1 |        | t = 3 |     half t % 2. So it needs one scale for a group of 64.
//
// A half takes four MMAs, and has 2 x 4 cells of 8 inputs for each part. Beside 16-bit weights they are in order, and
// ldmatrix deals them out. Beside codes, lane t of a row brings two cells, whose columns follow from how the weights
// are stored (weights.cuh).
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

// One for all of a warp's slices. The one-instruction reduction is not even declared before sm_80.
template <int Count>
__device__ __forceinline__ Float16Range range_of_slices(const Quad* x) {
  float own = x[0].largest_magnitude();
#pragma unroll
  for (int index = 1; index < Count; ++index) own = fmaxf(own, x[index].largest_magnitude());
#if __CUDA_ARCH__ >= 800
  const uint32_t largest = __reduce_max_sync(kAllLanes, __float_as_uint(own));
#else
  const uint32_t largest = reduce_lanes(__float_as_uint(own), Max{});
#endif
  return Float16Range::for_magnitude(__uint_as_float(largest));
}

// These take no branch, so the work on several slices overlaps.
__device__ __forceinline__ void store_if(bool wanted, uint32_t address, uint2 words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v2.u32 [%1], {%2, %3}; }" ::"r"(uint32_t{wanted}),
               "r"(address), "r"(words.x), "r"(words.y)
               : "memory");
}
__device__ __forceinline__ void store_if(bool wanted, uint32_t address, uint4 words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(uint32_t{wanted}),
      "r"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

// In these, a whole warp stores slices, each lane from four neighbouring inputs. Slices from `count` on are left out.
template <int Count>
struct SliceWriter {
  uint32_t first;  // the address of a TokenSlice
  int stride;      // in bytes
  int count;
  unsigned lane;

  __device__ __forceinline__ bool has(int index) const { return index == 0 || index < count; }

  __device__ __forceinline__ void store_floats(const Quad* x) const {
#pragma unroll
    for (int index = 0; index < Count; ++index)
      store_if(has(index), first + 16 * lane + index * stride, reinterpret_bits<uint4>(x[index]));
  }

  template <class Operand>
  __device__ __forceinline__ void store_pairs(const Quad* x) const {
    const auto place = [&](int part) {
      return first + 16 * TokenSlice::cell_of(lane / 16, part, lane / 8 % 2, lane / 2 % 4) + lane % 2 * 8;
    };
    Float16Range range;
    if constexpr (std::is_same_v<Operand, Float16>) range = range_of_slices<Count>(x);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const uint4 parts = split<Operand>(x[index], range.scale);
      store_if(has(index), place(0) + index * stride, uint2{parts.x, parts.z});
      store_if(has(index), place(1) + index * stride, uint2{parts.y, parts.w});
    }
    if (std::is_same_v<Operand, Float16> && lane / 2 < min(count, Count))
      item_at<TokenSlice>(first + lane / 2 * stride).halves[lane % 2].unscale = range.unscale;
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
    const Float16Range range = range_of_slices<Count>(x);
    float sums[Count];
#pragma unroll
    for (int index = 0; index < Count; ++index) sums[index] = x[index].sum();
    // Of 32 columns. Each eight lanes share out the slices.
    const float sum = sum_one_each(sums, 1, 8);
    const float next_sum = __shfl_xor_sync(kAllLanes, sum, 8);
    uint4 words[Count];
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const auto& [a, b, c, d] = x[index].at;
      const uint4 parts = split<Float16>({a, b * odd_scale, c, d * odd_scale}, range.scale);
      const uint2 own = is_second ? uint2{parts.y, parts.w} : uint2{parts.x, parts.z};
      const uint2 other{__shfl_xor_sync(kAllLanes, is_second ? parts.x : parts.y, partner),
                        __shfl_xor_sync(kAllLanes, is_second ? parts.z : parts.w, partner)};
      words[index] = {__byte_perm(own.x, other.x, low_halves), __byte_perm(own.x, other.x, high_halves),
                      __byte_perm(own.y, other.y, low_halves), __byte_perm(own.y, other.y, high_halves)};
    }
#pragma unroll
    for (int index = 0; index < Count; ++index) store_if(has(index), first + 16 * cell + index * stride, words[index]);
    constexpr int kSumLanes = 8 / Count;
    const int own = lane % 16 / kSumLanes;
    if (lane % kSumLanes == 0 && own < min(count, Count))
      item_at<TokenSlice>(first + own * stride).halves[lane / 16] = {
          range.unscale * unit, sum + next_sum, {sum, next_sum}};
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
