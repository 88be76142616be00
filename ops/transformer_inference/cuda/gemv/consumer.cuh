// A GEMV block's other warps, which multiply each stage as it arrives.
//
// Each unit's sums start from zero, and are then scaled and added in float32. That is where a group's scale and a
// span's go, and it keeps the MMA's truncation from building up. bfloat16 weights need neither.
#pragma once

#include "cuda/gemv/block.cuh"
#include "cuda/gemv/formats.cuh"

namespace opsmith::inference::gemv {

template <int LineTiles, Formats Which>
class Consumer {
 public:
  static constexpr int kTiles = warp_tiles(LineTiles);

  __device__ __forceinline__ Consumer(const Problem& problem, const Block& block, int warp)
      : problem_(problem), block_(block), lane_(threadIdx.x % kWarpSize), warp_(warp) {}

  // The prologue for `count` stages from `first` on, straight into shared memory. A token has a team of warps, or if
  // they are few, a warp has several tokens.
  __device__ __forceinline__ void convert(int first, int count) const {
    constexpr int kTogether = 2;
    const Tiling& tiling = problem_.tiling;
    const Prologue& prologue = problem_.prologue;
    const int teams = tiling.row_warps * tiling.column_warps >> block_.token_shift;
    const int member = warp_ & ((1 << block_.token_shift) - 1);
    const int team_columns = 8 * kWarpSize << block_.token_shift;
    const int first_column = first * tiling.stage_columns;
    const int end =
        min(first_column + count * tiling.stage_columns, (prologue.columns + kSpanColumns - 1) & -kSpanColumns);
    if (warp_ >> block_.token_shift >= teams) return;
#pragma unroll 1
    for (int token = warp_ >> block_.token_shift; token < block_.tokens; token += teams) {
      const float* row = block_.row_of(prologue, token);
      char* line = static_cast<char*>(__cvta_shared_to_generic(block_.inputs + 2 * token * tiling.input_pitch));
      const int own = first_column + member * 8 * kWarpSize;
      const Moments moments = own < end ? prologue.moments_of(row) : Moments{};
      float squares = 0;
#pragma unroll 1
      for (int start = own; start < end; start += kTogether * team_columns) {
        Octet x[kTogether];
        Octet weights[kTogether];
#pragma unroll
        for (int index = 0; index < kTogether && start + index * team_columns < end; ++index) {
          const int column = start + index * team_columns + 8 * lane_;
          x[index] = Octet::load(row + column, column < prologue.columns);
          weights[index] = prologue.load_weights(column);
        }
#pragma unroll
        for (int index = 0; index < kTogether && start + index * team_columns < end; ++index) {
          const int column = start + index * team_columns + 8 * lane_;
          squares += prologue.convert(x[index], weights[index], moments, column, end,
                                      line + ((column - first_column) >> 6) * problem_.span_bytes, tiling.input_pitch);
        }
      }
      if (!prologue.defers_norm()) continue;
      squares = reduce_lanes(squares, Sum{});
      float& total = block_.header().squares[(token << block_.token_shift) + member];
      if (lane_ == 0) total = first == 0 ? squares : total + squares;
    }
  }

  // `count` stages from `first` on, whose inputs start at the lines' start.
  __device__ __forceinline__ void multiply(int first, int count) {
    with_format<Which>(problem_, [&]<class Format>(Format) {
      if constexpr (LineTiles * kTileLines <= max_lines(kRescales<Format>)) multiply<Format>(first, count);
    });
  }

  // Into [column warps, tokens, sum_pitch]. A token's two parts are neighbouring lines, which one lane holds.
  __device__ __forceinline__ void store_sums(float* to) const {
    const Tiling& tiling = problem_.tiling;
    const bool has_parts = problem_.prologue.parts == 2;
    const int first_token = lane_ % 4 * (has_parts ? 1 : 2);
    to += (column_warp() * block_.tokens + first_token) * tiling.sum_pitch + first_row() + lane_ / 4;
#pragma unroll
    for (int line_tile = 0; line_tile < LineTiles; ++line_tile) {
      const int token = line_tile * (has_parts ? kTileLines / 2 : kTileLines);
      float* own = to + token * tiling.sum_pitch;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile, own += kTileRows) {
        const float4& sum = sums_[tile][line_tile];
        if (first_token + token < block_.tokens) {
          own[0] = has_parts ? sum.x + sum.y : sum.x;
          own[8] = has_parts ? sum.z + sum.w : sum.z;
        }
        if (!has_parts && first_token + token + 1 < block_.tokens) {
          own[tiling.sum_pitch] = sum.y;
          own[tiling.sum_pitch + 8] = sum.w;
        }
      }
    }
  }

 private:
  __device__ __forceinline__ int column_warp() const { return warp_ & (problem_.tiling.column_warps - 1); }
  __device__ __forceinline__ int first_row() const { return (warp_ >> problem_.column_shift) * kTiles * kTileRows; }

  template <class Format>
  __device__ __forceinline__ void multiply(int first, int count) {
    constexpr int kColumns = Format::kColumns;
    const Tiling& tiling = problem_.tiling;
    // Or the compiler works out every format's addresses ahead, and keeps them all in registers.
    int lane = lane_;
    asm volatile("" : "+r"(lane));
    Format formats[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) formats[tile].place(problem_, lane, first_row() + tile * kTileRows);
    // A single tile's lines past the last repeat it.
    const auto line_at = [&](int line) {
      return (LineTiles == 1 ? min(line, block_.tokens * problem_.prologue.parts - 1) : line) * tiling.input_pitch;
    };
    const Lines own{line_at(Format::input_line(lane)) + Format::input_byte(lane),
                    {line_at(lane % 4 * 2) + kPlainSpanBytes, line_at(lane % 4 * 2 + 1) + kPlainSpanBytes}};

    int input_stage = 0;
    int columns = problem_.prologue.columns - first * tiling.stage_columns;
#pragma unroll 1
    for (; count > 0; --count, columns -= tiling.stage_columns) {
      const uint32_t slot = block_.ring + slot_ * tiling.slot_bytes;
      const uint32_t inputs = block_.inputs + input_stage * tiling.stage_input_bytes;
      const int end = min(columns, tiling.stage_columns);
      slot_ = slot_ + 1 < tiling.slots ? slot_ + 1 : 0;
      input_stage = input_stage + 1 < tiling.input_stages ? input_stage + 1 : 0;
      sync_ring();
      const int step = tiling.column_warps * kColumns;
      const auto multiply_at = [&](int column) {
        multiply_unit(formats, own, slot, inputs + (column >> 6) * problem_.span_bytes, column);
      };
      int column = column_warp() * kColumns;
      // One tile has too little to do while it waits for each instruction's result.
      if constexpr (kTiles == 1) {
#pragma unroll 1
        for (; column + step < end; column += 2 * step) {
          multiply_at(column);
          multiply_at(column + step);
        }
        if (column < end) multiply_at(column);
      } else {
#pragma unroll 1
        for (; column < end; column += step) multiply_at(column);
      }
    }
  }

  // A lane's offsets from a span of the first line: of its inputs, and of the scales of its sums' two lines.
  struct Lines {
    int inputs;
    int scales[2];
  };

  template <class Format>
  __device__ __forceinline__ void multiply_unit(const Format (&formats)[kTiles], const Lines& own, uint32_t slot,
                                                uint32_t span, int column) {
    using Operand = typename Format::Operand;
    constexpr int kHalves = Format::kColumns / 32;
    constexpr bool kAddsInPlace = std::is_same_v<Format, NativeFormat<Bfloat16>>;
    decltype(formats[0].load(problem_, 0, 0)) weights[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile] = formats[tile].load(problem_, slot, column);
#pragma unroll
    for (int line_tile = 0; line_tile < LineTiles; ++line_tile, span += kTileLines * problem_.tiling.input_pitch) {
      // Most experts have far fewer tokens than a block has room for.
      if (block_.is_of_expert && line_tile > 0 && line_tile * kTileLines >= block_.tokens * problem_.prologue.parts)
        break;
      uint4 x[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        x[half] = Format::load_inputs(span + own.inputs + (kHalves == 1 ? 2 * (column & 32) : 0), half);
      float2 lines{1, 1};
      if (std::is_same_v<Operand, Float16> && problem_.span_bytes == kScaledSpanBytes)
        lines = {shared_at<float>(span + own.scales[0]), shared_at<float>(span + own.scales[1])};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        float4& sum = sums_[tile][line_tile];
        float4 unit = kAddsInPlace ? sum : float4{};
#pragma unroll
        for (int step = 0; step < weights[tile].kSteps; ++step) {
          const uint4& both = x[step / 2 % kHalves];
          multiply_add<Operand>(unit, weights[tile].steps[step], step % 2 == 0 ? both.x : both.z,
                                step % 2 == 0 ? both.y : both.w);
        }
        const auto [upper, lower] = weights[tile].scales;
        sum = kAddsInPlace ? unit
                           : float4{sum.x + unit.x * upper * lines.x, sum.y + unit.y * upper * lines.y,
                                    sum.z + unit.z * lower * lines.x, sum.w + unit.w * lower * lines.y};
      }
    }
  }

  const Problem& problem_;
  const Block& block_;
  int lane_;
  int warp_;
  int slot_ = 0;
  float4 sums_[kTiles][LineTiles] = {};
};

}  // namespace opsmith::inference::gemv
