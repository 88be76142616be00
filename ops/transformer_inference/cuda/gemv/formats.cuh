// How each way of storing weights reaches the tensor cores. Weights are the MMA's A operand (16 rows by 16 columns) and
// inputs its B operand (8 lines), so that a few tokens cost the fewest instructions. Lane 4g + t holds rows g and g +
// 8, and line g.
//
// A format is made for a lane and a tile of rows, and then loads one unit of 32 or 64 columns after another. Rows past
// the block's repeat its last.
#pragma once

#include "cuda/gemv/problem.cuh"
#include "cuda/gemv/weight_codec.cuh"

namespace opsmith::inference::gemv {

template <class Value>
__device__ __forceinline__ const Value& shared_at(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

// A tile's unit. The steps of any remainders follow those of the leading parts.
template <int Steps>
struct Fragment {
  static constexpr int kSteps = Steps;

  uint4 steps[Steps];
  float scales[2] = {1, 1};  // of the lane's two rows
};

struct FloatInputs {
  __device__ __forceinline__ static int input_line(int lane) { return lane % 8; }
  __device__ __forceinline__ static int input_byte(int lane) { return lane / 8 * 16; }
  // 32 columns, for two steps.
  __device__ __forceinline__ static uint4 load_inputs(uint32_t address, int index) {
    return load_matrices<false>(&shared_at<char>(address + 64 * index));
  }
};

// 16-bit weights that the tensor cores take as they are.
template <class Element>
class NativeFormat : public FloatInputs {
 public:
  using Operand = Element;
  static constexpr int kColumns = unit_columns(16, 0);

  __device__ __forceinline__ void place(const Problem& problem, int lane, int row) {
    const Tiling& tiling = problem.tiling;
    offset_ = problem.weight_copies.across
                  ? (lane / 16 * 8 + lane % 8) * tiling.weight_pitch + 2 * min(row + (lane & 8), tiling.block_rows - 8)
                  : min(row + lane % 16, tiling.block_rows - 1) * tiling.weight_pitch + (lane & 16);
  }

  __device__ __forceinline__ auto load(const Problem& problem, uint32_t slot, int column) const {
    Fragment<kColumns / 16> fragment;
    const int pitch = problem.tiling.weight_pitch;
    if (problem.weight_copies.across) {
#pragma unroll
      for (int step = 0; step < fragment.kSteps; ++step)
        fragment.steps[step] = load_matrices<true>(&shared_at<char>(offset_ + slot + (column + 16 * step) * pitch));
    } else {
#pragma unroll
      for (int step = 0; step < fragment.kSteps; ++step)
        fragment.steps[step] = load_matrices<false>(&shared_at<char>(offset_ + slot + 2 * column + 32 * step));
    }
    return fragment;
  }

 private:
  int offset_;
};

// Scales each row of a unit into float16's range, and splits it into that many parts.
template <int Parts, int Steps>
__device__ __forceinline__ Fragment<Parts * Steps> rescaled(const Quad (&values)[2][Steps]) {
  Fragment<Parts * Steps> fragment;
  uint4 parts[2][Steps];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float largest = 0;
#pragma unroll
    for (const Quad& quad : values[half]) largest = fmaxf(largest, quad.largest_magnitude());
    const Float16Range range = Float16Range::for_magnitude(reduce_lanes(largest, Max{}, 1, 4));
    fragment.scales[half] = range.unscale;
#pragma unroll
    for (int step = 0; step < Steps; ++step) parts[half][step] = split<Float16>(values[half][step], range.scale);
  }
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    const uint4 upper = parts[0][step];
    const uint4 lower = parts[1][step];
    fragment.steps[step] = {upper.x, lower.x, upper.z, lower.z};
    if constexpr (Parts == 2) fragment.steps[Steps + step] = {upper.y, lower.y, upper.w, lower.w};
  }
  return fragment;
}

// bfloat16 on sm_75, whose tensor cores lack it.
class ConvertedFormat : public NativeFormat<Float16> {
 public:
  __device__ __forceinline__ auto load(const Problem& problem, uint32_t slot, int column) const {
    const auto stored = NativeFormat::load(problem, slot, column);
    const auto widened = [](uint32_t first, uint32_t second) {
      return Quad{unpack<Bfloat16>(first).x, unpack<Bfloat16>(first).y, unpack<Bfloat16>(second).x,
                  unpack<Bfloat16>(second).y};
    };
    Quad values[2][kColumns / 16];
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      values[0][step] = widened(stored.steps[step].x, stored.steps[step].z);
      values[1][step] = widened(stored.steps[step].y, stored.steps[step].w);
    }
    return rescaled<1>(values);
  }
};

class Float32Format : public FloatInputs {
 public:
  using Operand = Float16;
  static constexpr int kColumns = unit_columns(32, 0);

  __device__ __forceinline__ void place(const Problem& problem, int lane, int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offsets_[half] = min(row + 8 * half + lane / 4, problem.tiling.block_rows - 1) *
                           (problem.weight_copies.across ? 4 : problem.tiling.weight_pitch) +
                       lane % 4 * 2 * column_bytes(problem);
    }
  }

  __device__ __forceinline__ auto load(const Problem& problem, uint32_t slot, int column) const {
    Quad values[2][kColumns / 16];
#pragma unroll
    for (int index = 0; index < kColumns / 4; ++index) {
      const uint32_t address = slot + (column + index / 2 * 8 + index % 2) * column_bytes(problem);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        values[half][index / 4].at[index % 4] = shared_at<float>(address + offsets_[half]);
    }
    return rescaled<2>(values);
  }

 private:
  __device__ __forceinline__ static int column_bytes(const Problem& problem) {
    return problem.weight_copies.across ? problem.tiling.weight_pitch : 4;
  }

  int offsets_[2];
};

template <class Format>
inline constexpr bool kRescales = std::is_same_v<Format, ConvertedFormat> || std::is_same_v<Format, Float32Format>;

// The MMA leaves the order of the columns free, so long as both operands agree. A lane decodes a quarter of its rows'
// unit, and takes the same inputs, paired as the codec pairs the codes.
template <class Stored, int Columns, bool InputsArePaired = false>
class CodedFormat {
 public:
  using Operand = typename Stored::Operand;
  static constexpr int kColumns = Columns;

  __device__ __forceinline__ void place(const Problem& problem, int lane, int row) {
    quarter_ = lane % 4 * kLaneBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      lines_[half] = min(row + 8 * half + lane / 4, problem.tiling.block_rows - 1) * problem.tiling.weight_pitch;
  }

  __device__ __forceinline__ auto load(const Problem& problem, uint32_t slot, int column) const {
    using Words = std::conditional_t<kLaneBytes == 12, uint3, Packet<float, kLaneBytes / 4>>;
    const uint32_t codes = slot + (column >> 3) * Stored::kBits + quarter_;
    const uint32_t groups = slot + problem.tiling.line_bytes + 4 * (column >> problem.group_shift);
    Fragment<Columns / 16> fragment;
    uint4 octets[2][Columns / 32];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Words words = shared_at<Words>(codes + lines_[half]);
      const typename Stored::Group group(shared_at<uint32_t>(groups + lines_[half]), problem.zero_point_mask);
      uint32_t stream[kLaneBytes / 4];
      memcpy(stream, &words, sizeof words);
      fragment.scales[half] = group.scale * Stored::kUnit;
#pragma unroll
      for (int index = 0; index < Columns / 32; ++index) octets[half][index] = Stored::octet(stream, index, group);
    }
#pragma unroll
    for (int index = 0; index < Columns / 32; ++index) {
      const uint4 upper = octets[0][index];
      const uint4 lower = octets[1][index];
      fragment.steps[2 * index] = {upper.x, lower.x, upper.y, lower.y};
      fragment.steps[2 * index + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    return fragment;
  }

  __device__ __forceinline__ static int input_line(int lane) { return lane / 4; }
  __device__ __forceinline__ static int input_byte(int lane) { return lane % 4 * (Columns / 2); }
  __device__ __forceinline__ static uint4 load_inputs(uint32_t address, int index) {
    const uint4 x = shared_at<uint4>(address + 16 * index);
    if constexpr (InputsArePaired) return x;
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
            __byte_perm(x.y, x.w, 0x7632)};
  }

 private:
  static constexpr int kLaneBytes = Columns / 4 * Stored::kBits / 8;

  int quarter_;
  int lines_[2];
};

// Which formats a kernel is compiled for. Where launches are short and several kernels take turns, code that is never
// run still costs each launch microseconds, so the native formats may have a kernel of their own.
enum class Formats { kAll, kNative, kOthers };

OPSMITH_INLINE bool is_native(const Problem& problem) {
  return problem.coding == Coding::kFloats && problem.weight_type == problem.prologue.operand;
}

// Calls body(Format{}).
template <Formats Which, class Body>
__device__ __forceinline__ void with_format(const Problem& problem, Body body) {
  if (Which == Formats::kNative || (Which == Formats::kAll && is_native(problem))) {
#if __CUDA_ARCH__ >= 800
    if (problem.weight_type == Type::kBfloat16) return body(NativeFormat<Bfloat16>{});
#endif
    return body(NativeFormat<Float16>{});
  }
  const auto with_groups = [&]<class Stored>(Stored) {
    if (problem.group_shift == 5) return body(CodedFormat<Stored, 32>{});
    if constexpr (Stored::kBits == 4) {
      if (problem.prologue.pairs_as_codes) return body(CodedFormat<Stored, 64, true>{});
    }
    body(CodedFormat<Stored, 64>{});
  };
  const Coding coding = problem.coding;
#if __CUDA_ARCH__ >= 800
  if (problem.prologue.operand == Type::kBfloat16) return with_groups(Codec<Coding::kInt4, Bfloat16>{});
#else
  if (coding == Coding::kFloats && problem.weight_type == Type::kBfloat16) return body(ConvertedFormat{});
#endif
  if (coding == Coding::kFloats) return body(Float32Format{});
  if (coding == Coding::kInt4) return with_groups(Codec<Coding::kInt4>{});
  if (coding == Coding::kInt8) return with_groups(Codec<Coding::kInt8>{});
  if (coding == Coding::kFp8) return body(CodedFormat<Codec<Coding::kFp8>, 64>{});
  body(CodedFormat<Codec<Coding::kFp6>, 64>{});
}

}  // namespace opsmith::inference::gemv
