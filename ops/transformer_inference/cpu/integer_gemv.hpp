// GEMV of int4 or int8 weights by quantized inputs, on one thread. For kernels.cpp only.
//
// Weights are multiplied as they lie, a vector at a time. That is a step: each lane adds up the products of a few
// neighbouring columns as an integer, which its group's scale times its block's turns into a float. The low nibbles of
// int4 are the even columns, so a step's inputs are sorted to match:
//
//     weights  | 1 0 | 3 2 | 5 4 | ...      inputs  | 0 | 2 | 4 | ...   | 1 | 3 | 5 | ...   | a scale for each lane |
//
// The products take code + offset, where the instruction needs them unsigned. The offset and the zero points are put
// right by one short dot product a row: (-offset - zero point) * scale of each group, times the sum of its inputs.
#pragma once

#include "cpu/gemv.hpp"
#include "cpu/input_blocks.hpp"

#ifdef OPSMITH_HAS_LANES

namespace opsmith::OPSMITH_ISA {

using inference::kGroupColumns;

template <Coding Codes>
struct StepOf {
  // Of inputs. NEON takes two vectors of int8, to convert half as often.
  static constexpr int64_t kVectors = Codes == Coding::kInt4 || kLanes == 4 ? 2 : 1;
  static constexpr int64_t kColumns = kVectors * kLanes * 4;
  static constexpr int64_t kBytes = kColumns * bits_of(Codes) / 8;
  static constexpr int64_t kWords = (kVectors + 1) * kLanes;
};

// One token in its gemv_input_words. The inputs of the row's whole steps come first. Those of the extra steps follow:
// the refinements, and a last step that the row does not fill. `extras` says how many they are, then which steps.
template <class Word>
struct StepInputs {
  OPSMITH_INLINE StepInputs(Word* memory, int64_t columns)
      : group_sums(memory),
        extras(group_sums + round_up(ceil_div<int64_t>(columns, kRun), kLineWords)),
        steps(extras + round_up(columns / kRun + 3, kLineWords)) {}

  Word* group_sums;  // padded with zeros to whole vectors
  Word* extras;      // of int32
  Word* steps;
};

// Each lane gets the word of its group, in a step of Groups groups. None beyond words[last] is read.
template <int Groups>
OPSMITH_INLINE Words words_by_lane(const float* words, int64_t last) {
  static constexpr int32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Vector lanes = splat(words[0]);
  OPSMITH_UNROLL
  for (int group = 1; group < Groups; ++group) {
    const auto is_later =
        native::less(native::splat_word(group * kLanes / Groups - 1), native::load_words(kLaneNumbers));
    lanes = native::blend(is_later, splat(words[smaller(group, last)]), lanes);
  }
  return native::as_words(lanes);
}

template <Coding Codes>
OPSMITH_INLINE void store_step(float* to, const uint8_t* __restrict codes, const float* run_scales) {
  using Step = StepOf<Codes>;
  auto* __restrict bytes = reinterpret_cast<uint8_t*>(to);
  if constexpr (Codes == Coding::kInt4) {
    for (int64_t pair = 0; pair < Step::kColumns / 2; ++pair) {
      bytes[pair] = codes[2 * pair];
      bytes[Step::kColumns / 2 + pair] = codes[2 * pair + 1];
    }
  } else {
    memcpy(bytes, codes, Step::kColumns);
  }
  constexpr int kRuns = Step::kColumns / kRun;
  native::store_words(to + Step::kVectors * kLanes, words_by_lane<kRuns>(run_scales, kRuns - 1));
}

template <Coding Codes>
void quantize_token(const Linear& linear, const float* x, float* memory) {
  using Step = StepOf<Codes>;
  const int64_t columns = linear.columns;
  const int64_t block_columns = inference::block_columns_of(linear);
  const StepInputs inputs(memory, columns);
  memset(inputs.group_sums, 0, static_cast<size_t>(inputs.extras - inputs.group_sums) * sizeof(float));
  int32_t extras = 0;
  const auto extra_step = [&](int64_t step) {
    const auto index = static_cast<int32_t>(step);
    memcpy(inputs.extras + ++extras, &index, sizeof index);
    return inputs.steps + (columns / Step::kColumns + extras - 1) * Step::kWords;
  };
  for (int64_t first = 0; first < columns; first += kGroupColumns) {
    alignas(kCacheLine) uint8_t codes[2][kGroupColumns] = {};
    float run_scales[2][kGroupColumns / kRun] = {};
    const int64_t count = smaller(kGroupColumns, columns - first);
    for (int64_t at = 0; at < count; at += block_columns) {
      const auto [block, refinement] = quantize_block(linear, x + first + at, count - at, codes[0] + at, codes[1] + at);
      inputs.group_sums[(first + at) >> linear.group_shift] +=
          block.code_sum * block.scale + refinement.code_sum * refinement.scale;
      for (int64_t run = at / kRun; run < (at + block_columns) / kRun; ++run) {
        run_scales[0][run] = block.scale;
        run_scales[1][run] = refinement.scale;
      }
    }
    for (int64_t at = 0; at < count; at += Step::kColumns) {
      const int64_t step = (first + at) / Step::kColumns;
      float* to = at + Step::kColumns <= count ? inputs.steps + step * Step::kWords : extra_step(step);
      store_step<Codes>(to, codes[0] + at, run_scales[0] + at / kRun);
      const float* scales = run_scales[1] + at / kRun;
      bool is_refined = false;
      for (int64_t run = 0; run < Step::kColumns / kRun; ++run) is_refined |= scales[run] != 0;
      if (is_refined) store_step<Codes>(extra_step(step), codes[1] + at, scales);
    }
  }
  memcpy(inputs.extras, &extras, sizeof extras);
}

inline void quantize_for_gemv(const Linear& linear, const float* x, int64_t tokens, float* inputs) {
  const auto quantize = linear.coding == Coding::kInt4 ? quantize_token<Coding::kInt4> : quantize_token<Coding::kInt8>;
  for (int64_t token = 0; token < tokens; ++token)
    quantize(linear, x + token * linear.columns, inputs + token * inference::gemv_input_words(linear.columns));
}

template <class Dots, Coding Codes>
OPSMITH_INLINE Vector add_step(Vector sums, const uint8_t* weights, Vector scales, const float* inputs) {
  using Step = StepOf<Codes>;
  const Words codes = native::load_words(weights);
  Words products;
  if constexpr (Codes == Coding::kInt4) {
    const Words nibbles = unsigned_nibbles(codes);
    products = Dots::add_products(low_nibbles(nibbles), native::load_words(inputs), native::splat_word(0));
    products = Dots::total(Dots::add_products(high_nibbles(nibbles), native::load_words(inputs + kLanes), products));
  } else {
    products = Dots::products_of_bytes(codes, native::load_words(inputs));
    if constexpr (Step::kVectors == 2)
      products =
          Dots::add_products(native::load_words(weights + 4 * kLanes), native::load_words(inputs + kLanes), products);
  }
  return multiply_add(native::to_float(products), times(scales, load(inputs + Step::kVectors * kLanes)), sums);
}

// A line takes many instructions here, so few loads are in flight, and even the L2 cache's latency would show.
OPSMITH_INLINE void fetch_lines(const TileRows& rows, int64_t offset) {
  fetch_ahead<kCacheLine>(rows, offset);
  for (const uint8_t* row : rows.weights) prefetch<1>(row + offset + kAhead / 2);
}

// One token's sums for a tile's rows. A step touches Groups groups.
template <class Dots, Coding Codes, int Groups>
void multiply_steps(const Linear& linear, const TileRows& rows, const float* token, float* out) {
  using Step = StepOf<Codes>;
  constexpr int32_t kOffset = Codes == Coding::kInt4 ? 8 : Dots::kByteOffset;
  const StepInputs inputs(token, linear.columns);
  const GroupWords words(linear);
  const int64_t groups = linear.groups();
  const int64_t whole_steps = linear.columns / Step::kColumns;
  const int group_shift = linear.group_shift;
  Vector sums[kTileRows] = {};

  const float* x = inputs.steps;
  for (int64_t step = 0; step < whole_steps; ++step, x += Step::kWords) {
    if (step * Step::kBytes % kCacheLine == 0) fetch_lines(rows, step * Step::kBytes);
    const int64_t group = step * Step::kColumns >> group_shift;
    OPSMITH_UNROLL_TILE
    for (int r = 0; r < kTileRows; ++r) {
      const Vector scales = words.scales(words_by_lane<Groups>(rows.scales[r] + group, Groups - 1));
      sums[r] = add_step<Dots, Codes>(sums[r], rows.weights[r] + step * Step::kBytes, scales, x);
    }
  }

  // A step may reach into the next row, where the inputs are zeros, but not past the matrix.
  const uint8_t* end = linear.weight.as<uint8_t>() + linear.rows * linear.row_bytes();
  const auto* extras = reinterpret_cast<const uint8_t*>(inputs.extras);
  for (int64_t extra = 1, count = word_at(extras); extra <= count; ++extra, x += Step::kWords) {
    const int64_t step = word_at(extras + 4 * extra);
    const int64_t group = step * Step::kColumns >> group_shift;
    if (step == whole_steps) fetch_lines(rows, step * Step::kBytes);
    OPSMITH_UNROLL_TILE
    for (int r = 0; r < kTileRows; ++r) {
      uint8_t spare[Step::kBytes];
      const uint8_t* weights = readable(rows.weights[r] + step * Step::kBytes, end, spare);
      const Vector scales = words.scales(words_by_lane<Groups>(rows.scales[r] + group, groups - 1 - group));
      sums[r] = add_step<Dots, Codes>(sums[r], weights, scales, x);
    }
  }

  for (int64_t group = 0; (kOffset != 0 || linear.has_zero_points) && group < groups; group += kLanes) {
    OPSMITH_UNROLL_TILE
    for (int r = 0; r < kTileRows; ++r) {
      const Words some = load_first(rows.scales[r] + group, groups - group);
      sums[r] = multiply_add(times(words.corrections(some, kOffset), words.scales(some)),
                             load(inputs.group_sums + group), sums[r]);
    }
  }
  store_sums(out, sums[0], sums[1], sums[2], sums[3]);
}

template <class Dots, Coding Codes, int Groups = StepOf<Codes>::kColumns / kRun>
auto step_multiplier(const Linear& linear) {
  if constexpr (Groups > 1) {
    if (Groups * linear.group_columns() > StepOf<Codes>::kColumns)
      return step_multiplier<Dots, Codes, Groups / 2>(linear);
  }
  return &multiply_steps<Dots, Codes, Groups>;
}

// A second token finds the tile's weights in the L1 cache.
template <class Dots>
void integer_gemv(const Product& job, const float* inputs, const RowSlice& slice) {
  const Linear& linear = job.linear;
  const auto multiply = linear.coding == Coding::kInt4 ? step_multiplier<Dots, Coding::kInt4>(linear)
                                                       : step_multiplier<Dots, Coding::kInt8>(linear);
  const int64_t token_words = inference::gemv_input_words(linear.columns);
  for_each_tile(job, slice, [&](const TileRows& rows, int64_t first, int64_t tokens, float* sums) {
    for (int64_t token = 0; token < tokens; ++token)
      multiply(linear, rows, inputs + (first + token) * token_words, sums + token * kTileRows);
  });
}

}  // namespace opsmith::OPSMITH_ISA

#endif
