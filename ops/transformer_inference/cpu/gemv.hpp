// GEMV for row-major weights and a few tokens, on one thread. For kernels.cpp only.
//
// Each output is a dot product along the lanes. Weights are decoded in registers and nothing is packed.
#pragma once

#include "cpu/epilogue.hpp"
#include "cpu/kernels.hpp"
#include "cpu/weight_codec.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::kTileRows;
using inference::RowSlice;

struct TileRows {
  int64_t numbers[kTileRows];
  const uint8_t* weights[kTileRows];
  const float* scales[kTileRows];
};

// A few rows times a few tokens, with all the sums in registers.
struct Tile : TileRows {
  const float* x;
  int64_t columns;
  int64_t group_runs;
  uint32_t zero_point_mask;
  float* sums;  // [tokens, kTileRows]
};

// How many bytes ahead each stream is asked for, into the L2 cache.
inline constexpr int64_t kAhead = 1024;

template <int64_t Bytes>
OPSMITH_INLINE void fetch_ahead(const TileRows& tile, int64_t offset) {
  for (const uint8_t* row : tile.weights) prefetch_all(row + offset + kAhead, Bytes);
}

template <class Run, int Tokens>
OPSMITH_INLINE void add_run(Vector (&sums)[Tokens][kTileRows], const Tile& tile, int64_t run,
                            const GroupScale (&groups)[kTileRows]) {
  Run weights[kTileRows];
  for (int r = 0; r < kTileRows; ++r) weights[r].open(tile.weights[r] + run * Run::kBytes);
  OPSMITH_UNROLL
  for (int64_t index = 0; index < kRun / kLanes; ++index) {
    const float* x = tile.x + run * kRun + index * kLanes;
    OPSMITH_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const Vector weight = groups[r].centred<Run::kCoding>(weights[r].vector(index));
      for (int t = 0; t < Tokens; ++t) sums[t][r] = multiply_add(weight, load(x + t * tile.columns), sums[t][r]);
    }
  }
}

// Covers each row's whole runs. A group's scale multiplies its sums, which costs less than scaling its weights.
template <class Run, int Tokens>
void multiply_tile(const Tile& tile) {
  const int64_t runs = tile.columns / kRun;
  Vector sums[Tokens][kTileRows] = {};
  if constexpr (Run::kCoding == Coding::kFloats) {
    for (int64_t run = 0; run < runs; ++run) {
      fetch_ahead<Run::kBytes>(tile, run * Run::kBytes);
      add_run<Run>(sums, tile, run, {});
    }
  } else {
    const int64_t group_runs = is_integer(Run::kCoding) ? tile.group_runs : inference::kGroupColumns / kRun;
    for (int64_t group = 0, run = 0; run < runs; ++group) {
      fetch_ahead<inference::kGroupColumns / kRun * Run::kBytes>(tile, run * Run::kBytes);
      GroupScale groups[kTileRows];
      for (int r = 0; r < kTileRows; ++r)
        groups[r] = group_scale<Run::kCoding>(tile.scales[r][group], tile.zero_point_mask);
      Vector unscaled[Tokens][kTileRows] = {};
      for (const int64_t end = smaller(run + group_runs, runs); run < end; ++run)
        add_run<Run>(unscaled, tile, run, groups);
      for (int r = 0; r < kTileRows; ++r) {
        const Vector scale = splat(groups[r].scale);
        for (int t = 0; t < Tokens; ++t) sums[t][r] = multiply_add(unscaled[t][r], scale, sums[t][r]);
      }
    }
  }
  for (int64_t t = 0; t < Tokens; ++t)
    store_sums(tile.sums + t * kTileRows, sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
}

// Moves the tile over the tokens, in the widest steps that fit.
template <class Run, int Tokens = kRegisters == 32 ? 6 : 3>
void multiply_tokens(Tile& tile, int64_t tokens) {
  for (; tokens >= Tokens; tokens -= Tokens) {
    multiply_tile<Run, Tokens>(tile);
    tile.x += Tokens * tile.columns;
    tile.sums += int64_t{Tokens} * kTileRows;
  }
  if constexpr (Tokens > 1) multiply_tokens<Run, Tokens == 6 ? 4 : Tokens == 4 ? 2 : Tokens - 1>(tile, tokens);
}

inline auto tile_multiplier(const Linear& linear) {
  if (linear.coded())
    return with_coded_run(linear.coding, [](auto run) { return &multiply_tokens<typename decltype(run)::type>; });
  return with_element(linear.weight.type, [](auto element) { return &multiply_tokens<FloatRun<decltype(element)>>; });
}

// The columns after a row's last whole run.
inline void add_last_columns(const Linear& linear, int64_t row, const float* x, int64_t tokens, float* sums) {
  for (int64_t column = linear.columns / kRun * kRun; column < linear.columns; ++column) {
    const float weight = linear.at(row, column);
    for (int64_t token = 0; token < tokens; ++token)
      sums[token * kTileRows] += weight * x[token * linear.columns + column];
  }
}

// Sums are gathered for this many tiles and tokens, and then finished together.
inline constexpr int64_t kStripTiles = 32;
inline constexpr int64_t kStripTokens = 12;

// Each tile has a row from each of four streams, which lie `spacing` rows apart.
struct Strip {
  int64_t row;
  int64_t spacing;
  int64_t end;  // where a stream would pass it, the last row stands in
  int64_t tiles;
  int64_t token;
  int64_t tokens;
};

inline void finish_strip(const Product& job, const Strip& strip, const float (*sums)[kStripTokens * kTileRows]) {
  for (int64_t place = 0; place < strip.tokens * kTileRows; ++place) {
    const int64_t row = strip.row + place % kTileRows * strip.spacing;
    if (row >= strip.end) continue;
    float of_stream[kStripTiles] = {};
    for (int64_t index = 0; index < strip.tiles; ++index) of_stream[index] = sums[index][place];
    epilogue(job, strip.token + place / kTileRows, row, smaller(strip.tiles, strip.end - row), of_stream);
  }
}

// Makes a slice's outputs. multiply(rows, first token, tokens, sums) gives a tile's sums, as [tokens, kTileRows].
template <class Multiply>
OPSMITH_INLINE void for_each_tile(const Product& job, const RowSlice& slice, Multiply multiply) {
  const Linear& linear = job.linear;
  const int64_t row_bytes = linear.row_bytes();
  const int64_t groups = linear.coded() ? linear.groups() : 0;
  const int64_t spacing = ceil_div<int64_t>(slice.end - slice.begin, kTileRows);
  for (int64_t offset = 0; slice.index == 0 && offset < kAhead; offset += kCacheLine) {
    for (int r = 0; r < kTileRows; ++r)
      prefetch(linear.weight.as<uint8_t>() + (slice.begin + r * spacing) * row_bytes + offset);
  }
  const int64_t last = spacing * (slice.index + 1) / slice.count;
  for (int64_t done = spacing * slice.index / slice.count; done < last; done += kStripTiles) {
    for (int64_t token = 0; token < job.tokens; token += kStripTokens) {
      const Strip strip{slice.begin + done,
                        spacing,
                        slice.end,
                        smaller(kStripTiles, last - done),
                        token,
                        smaller(kStripTokens, job.tokens - token)};
      float sums[kStripTiles][kStripTokens * kTileRows];
      for (int64_t index = 0; index < strip.tiles; ++index) {
        TileRows rows;
        for (int r = 0; r < kTileRows; ++r) {
          rows.numbers[r] = smaller(strip.row + index + r * spacing, strip.end - 1);
          rows.weights[r] = linear.weight.as<uint8_t>() + rows.numbers[r] * row_bytes;
          rows.scales[r] = linear.scales + rows.numbers[r] * groups;
          prefetch_all(rows.scales[r] + groups + 48, groups);
        }
        multiply(rows, token, strip.tokens, sums[index]);
      }
      finish_strip(job, strip, sums);
    }
  }
}

inline void gemv(const Product& job, const RowSlice& slice) {
  const Linear& linear = job.linear;
  const auto multiply_runs = tile_multiplier(linear);
  for_each_tile(job, slice, [&](const TileRows& rows, int64_t token, int64_t tokens, float* sums) {
    const float* x = job.x + token * linear.columns;
    Tile tile{rows, x, linear.columns, linear.group_columns() / kRun, linear.zero_point_mask(), sums};
    multiply_runs(tile, tokens);
    for (int r = 0; linear.columns % kRun != 0 && r < kTileRows; ++r)
      add_last_columns(linear, rows.numbers[r], x, tokens, sums + r);
  });
}

}  // namespace opsmith::OPSMITH_ISA
