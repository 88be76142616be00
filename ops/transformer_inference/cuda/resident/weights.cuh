// From the ring into registers. A warp holds four slices at a time, already decoded into the MMA's A operand (see
// operands.cuh), and from sm_90 on takes a product's first four before its input has come.
#pragma once

#include "cuda/resident/operands.cuh"
#include "cuda/resident/ring.cuh"

namespace opsmith::inference::resident {

inline constexpr int kHeldSlices = 4;
#if __CUDA_ARCH__ >= 800
inline constexpr bool kHasBfloat16Mma = true;
#else
inline constexpr bool kHasBfloat16Mma = false;
#endif

// How many of a warp's slices a stage has, and their columns. A float32 slice fills its registers with 64 columns, and
// so does a column-major one, whose lower half is 8 more rows.
OPSMITH_INLINE constexpr int stage_slices(Format format) {
  return format == Format::kWideInt4 ? 4 : is_coded(format) ? 2 : 1;
}
OPSMITH_INLINE constexpr int slice_columns(Format format) { return format <= Format::k16Bit ? kSliceColumns : 64; }

struct HeldSlice {
  uint4 operands[4];   // of the four MMAs
  uint32_t scales[2];  // of the first 32 columns of the lane's half, and of the last
  uint32_t inputs;     // the address of the first token's TokenSlice
  uint32_t sums;       // and of its rows' sums
};

// A lane's byte offsets, which are the same throughout a step.
struct LaneOffsets {
  int weights;  // in a stage
  int scales;
  int slice;      // from a stage's first TokenSlice to the warp's
  int inputs[2];  // in a pair of tokens' TokenSlices
  int half;
  int sums;  // from a pair of tokens' sums

  __device__ __forceinline__ LaneOffsets(const Program& program, const Thread& thread) {
    const auto [warp, lane] = thread;
    const int g = lane / 4;
    const int t = lane % 4;
    const Format format = program.format;
    // ldmatrix takes the address of 16 bytes from each lane.
    const int row = lane % 8 * kStageRowStride;
    if (format <= Format::kInt4) {
      weights = row + 64 * warp + lane / 8 * 16;
    } else if (format == Format::kFp6) {
      weights = g * kStageRowStride + 96 * warp + 12 * t;
    } else if (is_coded(format)) {
      weights = row + 128 * warp + lane / 8 * 16;
    } else if (format == Format::k16Bit) {
      weights = row + 256 * warp + lane / 8 % 2 * 128 + lane / 16 * 16;
    } else if (format == Format::kFloat32) {
      weights = g * kStageRowStride + 256 * warp + 32 * t;
    } else if (format == Format::k16BitColumns) {
      weights = warp * kStageRowStride + 32 * (lane / 16 * 8 + lane % 8) + (lane / 8 ^ g) % 2 * 16;
    } else {
      weights = warp * kStageRowStride + 32 * t + 4 * g;
    }
    weights += offsetof(Stage, weights);
    scales =
        offsetof(Stage, scales) + 4 * g * kScaleRowStride + (2 * warp + t % 2) * (format == Format::kWideInt4 ? 4 : 8);
    slice = warp * slice_columns(format) / kSliceColumns * program.tokens * kSliceBytes;

    const bool has_16_rows = format == Format::k16BitColumns;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      if (program.operand == Type::kFloat32) {
        inputs[index] = warp % 2 * 256 + (format == Format::kFloat32 ? 32 * t + 16 * index : 16 * t + 64 * index);
      } else if (program.operand == Type::kBfloat16 && !kHasBfloat16Mma) {
        inputs[index] = (has_16_rows ? warp % 2 : index) * 256 + 8 * t;
      } else {
        // The B operand's column, and the cell of it that the lane loads or gives to ldmatrix.
        const int column = is_coded(format) ? g : lane % 8;
        const int cell = is_coded(format) ? t : lane / 8;
        inputs[index] = column / 4 * kSliceBytes +
                        16 * TokenSlice::cell_of(has_16_rows ? warp % 2 : column / 2 % 2, column % 2, index, cell);
      }
    }
    half = t / 2 * kSliceBytes + offsetof(TokenSlice, halves) + t % 2 * sizeof(TokenSlice::Half);
    sums = (t % 2 * program.tokens + t / 2) * kSumsBytes + 4 * (warp * kStageRows + g);
  }
};

// Codes become float16 numbers that are exact but for a power of two. Integers are made unsigned and read as
// subnormals, which takes one instruction a pair; their offset is subtracted with the zero point.
namespace decode {

// Pair `index` of a cell's four, from the cell's one or two words.
template <Format F>
__device__ __forceinline__ uint32_t pair_of(const uint32_t* words, int cell, int index) {
  if constexpr (F <= Format::kInt4) {
    const int shift = index % 2 * 4;
    return masked_xor(words[cell] >> index / 2 * 8, 0x000f000fU << shift, 0x00080008U << shift);
  } else if constexpr (F == Format::kFp6) {
    // A cell is six bytes, so the second starts in the middle of a word.
    const int sign = 16 * cell + 6 * index + 5;
    const int byte = sign / 8;
    const uint32_t order = (byte + 7) % 8 | byte << 4 | (byte + 2) << 8 | (byte + 3) << 12;
    const uint32_t tops = __byte_perm(words[cell], words[cell + 1], order) << (7 - sign % 8);
    return masked_xor(tops >> 2, 0x1f001f00, tops & 0x80008000U);
  } else {
    const uint32_t bytes = __byte_perm(words[2 * cell], words[2 * cell + 1], 0x4400 + 0x1111 * index);
    return F == Format::kInt8 ? masked_xor(bytes, 0x00ff00ff, 0x00800080)
                              : masked_xor(bytes >> 1, 0x3f803f80, bytes & 0x80008000U);
  }
}

}  // namespace decode

// A lane's codes of one slice, as they are stored.
template <Format F>
struct Codes {
  uint32_t halves[2][4];

  // `from` is the lane's place in the warp's first slice.
  __device__ __forceinline__ void load(uint32_t from, int slice) {
    if constexpr (F <= Format::kInt4) {
      const uint4 words = load_matrices<false>(&item_at<char>(from + slice * kWarps * 64));
      halves[0][0] = words.x, halves[0][1] = words.y, halves[1][0] = words.z, halves[1][1] = words.w;
    } else if constexpr (F == Format::kFp6) {
#pragma unroll
      for (int index = 0; index < 6; ++index)
        halves[index / 3][index % 3] = item_at<uint32_t>(from + slice * kWarps * 96 + index / 3 * 48 + index % 3 * 4);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 words = load_matrices<false>(&item_at<char>(from + slice * kWarps * 128 + 64 * half));
        memcpy(halves[half], &words, sizeof words);
      }
    }
  }

  __device__ __forceinline__ uint4 operand(int mma) const {
    const auto pair = [&](int half, int next) { return decode::pair_of<F>(halves[half], mma / 2, mma % 2 * 2 + next); };
    return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
  }
};

template <Format F>
__device__ __forceinline__ uint4 load_floats(uint32_t from, int index) {
  if constexpr (F == Format::k16Bit) {
    return load_matrices<false>(&item_at<char>(from + 32 * index));
  } else if constexpr (F == Format::k16BitColumns) {
    return load_matrices<true>(&item_at<char>(from + 512 * index));
  } else if constexpr (F == Format::kFloat32) {
    return item_at<uint4>(from + index % 2 * 16 + index / 2 * 128);
  } else {
    const uint32_t* words = &item_at<uint32_t>(from + 512 * index);
    return {words[0], words[32], words[64], words[96]};
  }
}

// Takes as many of the `left` stages as it can hold. Slices past the last hold zeros, beside inputs and sums that
// exist.
template <Format F>
__device__ __forceinline__ void take_stages(HeldSlice (&held)[kHeldSlices], const Program& program,
                                            const LaneOffsets& offsets, int& left, Ring& ring) {
  constexpr int kSlices = stage_slices(F);
#pragma unroll
  for (int first = 0; first < kHeldSlices; first += kSlices) {
    if (first > 0 && left <= first / kSlices) {
#pragma unroll
      for (int index = 0; index < kSlices; ++index)
        held[first + index] = {{}, {}, held[first - 1].inputs, held[first - 1].sums};
      continue;
    }
    const uint32_t stage = ring.stage();
    ring.wait_until_filled();
    const StagePlaces places = item_at<Stage>(stage).places;
    Codes<F> codes[kSlices];
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      HeldSlice& own = held[first + index];
      own.inputs =
          min(places.first_inputs + offsets.slice + index * kWarps * kSliceBytes * program.tokens, places.last_inputs);
      own.sums = places.sums;
      own.scales[0] = own.scales[1] = 0;
      if constexpr (F == Format::kWideInt4) {
        own.scales[0] = item_at<uint32_t>(stage + offsets.scales + index * kWarps * 8);
      } else if constexpr (is_coded(F)) {
        const uint2 scales = item_at<uint2>(stage + offsets.scales + index * kWarps * 16);
        own.scales[0] = scales.x, own.scales[1] = scales.y;
      }
      if constexpr (is_coded(F)) {
        codes[index].load(stage + offsets.weights, index);
      } else {
#pragma unroll
        for (int part = 0; part < 4; ++part) own.operands[part] = load_floats<F>(stage + offsets.weights, part);
      }
    }
    ring.release(program);
    if constexpr (is_coded(F)) {
#pragma unroll
      for (int index = 0; index < 4 * kSlices; ++index)
        held[first + index / 4].operands[index % 4] = codes[index / 4].operand(index % 4);
    }
  }
  left -= kHeldSlices / kSlices;
}

// Calls body(std::integral_constant<Format, F>{}), with the fewest comparisons for the commonest formats.
template <class Body>
__device__ __forceinline__ void with_format(Format format, Body body) {
  if (format == Format::k16Bit) return body(std::integral_constant<Format, Format::k16Bit>{});
  if (format == Format::kWideInt4) return body(std::integral_constant<Format, Format::kWideInt4>{});
  if (format == Format::kInt4) return body(std::integral_constant<Format, Format::kInt4>{});
  if (format == Format::kInt8) return body(std::integral_constant<Format, Format::kInt8>{});
  if (format == Format::kFp8) return body(std::integral_constant<Format, Format::kFp8>{});
  if (format == Format::kFp6) return body(std::integral_constant<Format, Format::kFp6>{});
  if (format == Format::kFloat32) return body(std::integral_constant<Format, Format::kFloat32>{});
  if (format == Format::k16BitColumns) return body(std::integral_constant<Format, Format::k16BitColumns>{});
  body(std::integral_constant<Format, Format::kFloat32Columns>{});
}

}  // namespace opsmith::inference::resident
