// GEMV for row-major weights and a few tokens, on one thread. For kernels.cpp only.
//
// Each output is a dot product along the lanes. Weights are decoded in registers and nothing is packed.
#pragma once

#include "cpu/epilogue.hpp"
#include "cpu/kernels.hpp"
#include "cpu/weight_codec.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::kTileRows;

// A few rows times a few tokens, with all the sums in registers.
struct Tile {
  const uint8_t* weights[kTileRows];
  const float* scales[kTileRows];
  const float* x;
  int64_t columns;
  int64_t group_runs;
  uint32_t zero_point_mask;
  float* sums;  // [tokens, kTileRows]
};

template <int64_t Bytes>
OPSMITH_INLINE void fetch_ahead(const Tile& tile, int64_t offset) {
  constexpr int64_t kAhead = 1024;
  for (const uint8_t* row : tile.weights) prefetch_all(row + offset + kAhead, Bytes);
}

template <class Run, int Tokens>
OPSMITH_INLINE void add_run(Vector (&sums)[Tokens][kTileRows], const Tile& tile, int64_t run,
                            const GroupScale* groups) {
  Run weights[kTileRows];
  for (int r = 0; r < kTileRows; ++r) weights[r].open(tile.weights[r] + run * Run::kBytes);
  OPSMITH_UNROLL
  for (int64_t index = 0; index < kRun / kLanes; ++index) {
    const float* x = tile.x + run * kRun + index * kLanes;
    OPSMITH_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      Vector weight = weights[r].vector(index);
      if constexpr (Run::kCoding == Coding::kInt8 || Run::kCoding == Coding::kInt4)
        weight = add(weight, splat(-groups[r].zero));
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
      add_run<Run>(sums, tile, run, nullptr);
    }
  } else {
    for (int64_t group = 0, run = 0; run < runs; ++group) {
      fetch_ahead<inference::kGroupColumns / kRun * Run::kBytes>(tile, run * Run::kBytes);
      GroupScale groups[kTileRows];
      for (int r = 0; r < kTileRows; ++r)
        groups[r] = group_scale<Run::kCoding>(tile.scales[r][group], tile.zero_point_mask);
      Vector unscaled[Tokens][kTileRows] = {};
      for (const int64_t end = smaller(run + tile.group_runs, runs); run < end; ++run)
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

inline void multiply_strip(const Product& job, const Strip& strip) {
  const Linear& linear = job.linear;
  const auto multiply_runs = tile_multiplier(linear);
  const int64_t row_bytes = linear.row_bytes();
  const int64_t groups = linear.coded() ? linear.groups() : 0;
  const float* x = job.x + strip.token * linear.columns;
  float sums[kStripTiles][kStripTokens * kTileRows];
  for (int64_t index = 0; index < strip.tiles; ++index) {
    const auto row_of = [&](int stream) { return smaller(strip.row + index + stream * strip.spacing, strip.end - 1); };
    Tile tile{{}, {}, x, linear.columns, linear.group_columns() / kRun, linear.zero_point_mask(), sums[index]};
    for (int r = 0; r < kTileRows; ++r) {
      tile.weights[r] = linear.weight.as<uint8_t>() + row_of(r) * row_bytes;
      tile.scales[r] = linear.scales + row_of(r) * groups;
      if (linear.coded()) prefetch(tile.scales[r] + 2 * groups + 32);
    }
    multiply_runs(tile, strip.tokens);
    for (int r = 0; linear.columns % kRun != 0 && r < kTileRows; ++r)
      add_last_columns(linear, row_of(r), x, strip.tokens, sums[index] + r);
  }
  for (int64_t place = 0; place < strip.tokens * kTileRows; ++place) {
    const int64_t row = strip.row + place % kTileRows * strip.spacing;
    if (row >= strip.end) continue;
    float of_stream[kStripTiles] = {};
    for (int64_t index = 0; index < strip.tiles; ++index) of_stream[index] = sums[index][place];
    epilogue(job, strip.token + place / kTileRows, row, smaller(strip.tiles, strip.end - row), of_stream);
  }
}

// Memory is read as four long streams, one through each quarter of the range.
inline void gemv(const Product& job, int64_t begin, int64_t end) {
  const int64_t spacing = ceil_div<int64_t>(end - begin, kTileRows);
  for (int64_t done = 0; done < spacing; done += kStripTiles) {
    for (int64_t token = 0; token < job.tokens; token += kStripTokens) {
      multiply_strip(job, {begin + done, spacing, end, smaller(kStripTiles, spacing - done), token,
                           smaller(kStripTokens, job.tokens - token)});
    }
  }
}

}  // namespace opsmith::OPSMITH_ISA
