// Flash attention for prompts, on one thread. For kernels.cpp only.
//
// A task has a tile of queries that share a key head (GQA), one in each lane, and goes through their keys a tile at a
// time. Both products are the GEMM's outer products, and the online softmax never crosses lanes:
//
//     S[key][query] = K Q^T          m' = max(m, S)          P = e^(S - m')
//     O[column][query] = O e^(m - m') + V^T P                l = l e^(m - m') + sum of P          out = O / l
//
// Tiles of keys end at fixed positions, and a key that a query does not see adds exactly nothing. So a query's result
// does not depend on the pages, on its neighbours in the tile or on the threads.
#pragma once

#include "cpu/packing.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::kFlashKeys;
using inference::kFlashQueries;

class FlashAttention {
 public:
  FlashAttention(const inference::Attention& job, const inference::Batch& batch, const inference::QueryTile& tile,
                 float* scratch)
      : job_(job),
        batch_(batch),
        tile_(tile),
        depth_(round_up(job.heads.size, kLineWords)),
        group_floats_(depth_ * kLanes),
        groups_(ceil_div<int64_t>(tile.count, kLanes)),
        keys_(scratch),
        values_(keys_ + kFlashKeys * depth_),
        queries_(values_ + kFlashKeys * depth_),
        out_(queries_ + groups_ * group_floats_) {}

  void run() {
    load_queries();
    const auto load_keys = with_element(batch_.cache.data.type,
                                        [](auto element) { return &FlashAttention::load_keys<decltype(element)>; });
    for (int64_t first = first_visible_[0], end = end_of_visible_[tile_.count - 1]; first < end;) {
      const int64_t count = smaller(kFlashKeys - first % kFlashKeys, end - first);
      (this->*load_keys)(first, count, end);
      for (int64_t group = 0; group + 2 <= groups_; group += 2) attend<2>(group, first, count);
      if (groups_ % 2 != 0) attend<1>(groups_ - 1, first, count);
      first += count;
    }
    store_outputs();
  }

 private:
  static constexpr int64_t kGroupScores = kFlashKeys * kLanes;
  static_assert(kFlashKeys % kRegisterRows == 0);

  // Within the sequence. In spare lanes the last query stands in.
  int64_t token_of(int64_t query) const { return (tile_.first + smaller(query, tile_.count - 1)) / job_.heads.group(); }
  int64_t head_of(int64_t query) const {
    return tile_.key_head * job_.heads.group() + (tile_.first + query) % job_.heads.group();
  }

  void load_queries() {
    const int32_t first_token = batch_.first_token(tile_.sequence);
    const int32_t past = batch_.past(tile_.sequence);
    for (int64_t group = 0; group < groups_; ++group) {
      const float* rows[kLanes];
      for (int64_t lane = 0, query = group * kLanes; lane < kLanes; ++lane, ++query) {
        const auto token = static_cast<int32_t>(token_of(query));
        rows[lane] = job_.query_of(first_token + token, head_of(query));
        first_visible_[query] = batch_.first_visible(past + token, job_.scoring.window);
        end_of_visible_[query] = batch_.end_of_visible(past + token);
        largest_[query] = inference::kLowestScore;
        total_[query] = 0;
      }
      pack_group<FmaUnit>(rows, job_.heads.size, depth_, queries_ + group * group_floats_);
    }
    for (int64_t index = 0; index < groups_ * group_floats_; index += kLanes) {
      store(queries_ + index, times(load(queries_ + index), splat(job_.scoring.scale)));
      store(out_ + index, splat(0));
    }
  }

  // Widens keys into strips and values into rows, and prefetches the next tile's.
  template <class Element>
  void load_keys(int64_t first, int64_t count, int64_t end) {
    const int64_t size = job_.heads.size;
    const int64_t value_offset = batch_.cache.value_offset;
    const auto key_at = [&](int64_t position) {
      return batch_.cache.data.as<Element>() +
             batch_.key_offset(job_.layer, tile_.sequence, tile_.key_head, static_cast<int32_t>(position));
    };
    for (int64_t key = 0; key < round_up(count, kRegisterRows); ++key) {
      const Element* from = key_at(first + smaller(key, count - 1));
      float* strip = keys_ + place_in_strips<FmaUnit>(key, 0, depth_);
      for (int64_t column = 0; column < depth_; column += kLanes) {
        store(strip + place_in_strips<FmaUnit>(0, column, depth_), load_at_most(from + column, size - column));
        store(values_ + key * depth_ + column, load_at_most(from + value_offset + column, size - column));
      }
      if (first + count + key >= end) continue;
      const Element* later = key_at(first + count + key);
      prefetch_all(later, size);
      prefetch_all(later + value_offset, size);
    }
  }

  template <int Groups>
  void attend(int64_t group, int64_t first, int64_t count) {
    count = smaller(count, end_of_visible_[(group + Groups) * kLanes - 1] - first);
    if (count <= 0 || first + count <= first_visible_[group * kLanes]) return;
    Prefetcher nothing;
    for (int64_t key = 0; key < count; key += kRegisterRows) {
      FmaUnit::multiply<Groups>({keys_ + key * depth_, queries_ + group * group_floats_, group_floats_,
                                 scores_ + key * kLanes, kGroupScores, depth_, false},
                                nothing);
    }
    Vector kept[Groups];
    for (int64_t index = 0; index < Groups; ++index) {
      mask(scores_ + index * kGroupScores, (group + index) * kLanes, first, count);
      kept[index] = update_softmax(scores_ + index * kGroupScores, (group + index) * kLanes, count);
    }
    int64_t column = 0;
    for (; column + kRegisterRows <= depth_; column += kRegisterRows)
      add_values<kRegisterRows>(group, column, count, kept);
    for (; column < depth_; column += kRegisterRows / 3) add_values<kRegisterRows / 3>(group, column, count, kept);
  }

  // For the group that starts at `query`.
  OPSMITH_OUT_OF_LINE void mask(float* scores, int64_t query, int64_t first, int64_t count) const {
    const inference::Mask& mask = batch_.mask;
    if (!mask.causal()) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int64_t row = mask.row(tile_.sequence, head_of(query + lane), token_of(query + lane));
        for (int64_t key = 0; key < count; ++key) scores[key * kLanes + lane] += mask.bias(row, first + key);
      }
      return;
    }
    // Flags are the same for all of a sequence's queries.
    for (int64_t key = 0; mask.data != nullptr && key < count; ++key) {
      if (mask.bias(mask.row(tile_.sequence, 0, 0), first + key) != 0) store(scores + key * kLanes, splat(-INFINITY));
    }
    if (first >= first_visible_[query + kLanes - 1] && first + count <= end_of_visible_[query]) return;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      for (int64_t key = 0; key < smaller(first_visible_[query + lane] - first, count); ++key)
        scores[key * kLanes + lane] = -INFINITY;
      for (int64_t key = larger(end_of_visible_[query + lane] - first, 0); key < count; ++key)
        scores[key * kLanes + lane] = -INFINITY;
    }
  }

  // Turns a group's scores into weights, and returns what those of earlier tiles must be multiplied by.
  OPSMITH_INLINE Vector update_softmax(float* scores, int64_t query, int64_t count) {
    const Vector previous = load(largest_ + query);
    Vector largest = previous;
    for (int64_t key = 0; key < count; ++key) largest = maximum(load(scores + key * kLanes), largest);
    const Vector shift = times(largest, splat(-1));
    Vector total = splat(0);
    for (int64_t key = 0; key < count; ++key) {
      const Vector weights = exponential(add(load(scores + key * kLanes), shift));
      store(scores + key * kLanes, weights);
      total = add(total, weights);
    }
    const Vector kept = exponential(add(previous, shift));
    store(largest_ + query, largest);
    store(total_ + query, multiply_add(load(total_ + query), kept, total));
    return kept;
  }

  template <int Columns, int Groups>
  OPSMITH_OUT_OF_LINE void add_values(int64_t group, int64_t column, int64_t count, const Vector (&kept)[Groups]) {
    Vector sums[Columns][Groups];
    OPSMITH_UNROLL_TILE
    for (auto& of_column : sums) {
      for (Vector& sum : of_column) sum = splat(0);
    }
    for (int64_t key = 0; key < count; ++key)
      add_outer_product<FmaUnit, 1>(sums, values_ + key * depth_ + column, scores_ + key * kLanes, kGroupScores);
    OPSMITH_UNROLL_TILE
    for (int64_t index = 0; index < Groups; ++index) {
      float* out = out_ + (group + index) * group_floats_ + column * kLanes;
      const Vector factor = kept[index];
      OPSMITH_UNROLL_TILE
      for (int64_t row = 0; row < Columns; ++row)
        store(out + row * kLanes, multiply_add(load(out + row * kLanes), factor, sums[row][index]));
    }
  }

  void store_outputs() {
    const int32_t first_token = batch_.first_token(tile_.sequence);
    const int64_t size = job_.heads.size;
    // The queries' room is free by now.
    float* rows = queries_;
    for (int64_t group = 0; group < groups_; ++group) {
      for (int64_t column = 0; column < depth_; column += kLanes)
        transpose(out_ + group * group_floats_ + column * kLanes, kLanes, rows + column, depth_);
      for (int64_t lane = 0, query = group * kLanes; lane < kLanes && query < tile_.count; ++lane, ++query) {
        float* __restrict out =
            job_.out.as<float>() + (first_token + token_of(query)) * job_.heads.width() + head_of(query) * size;
        const float share = inference::weighted_mean(1, total_[query]);
        for (int64_t column = 0; column < size; ++column) out[column] = rows[lane * depth_ + column] * share;
      }
    }
  }

  alignas(kCacheLine) float scores_[2 * kGroupScores];  // [group][key][lane]
  float largest_[kFlashQueries];
  float total_[kFlashQueries];
  int32_t first_visible_[kFlashQueries];
  int32_t end_of_visible_[kFlashQueries];
  const inference::Attention& job_;
  const inference::Batch& batch_;
  inference::QueryTile tile_;
  int64_t depth_;  // a head's size, padded with zeros
  int64_t group_floats_;
  int64_t groups_;
  float* keys_;     // the microkernel's A
  float* values_;   // [key][column]
  float* queries_;  // the microkernel's B, scaled
  float* out_;      // [group][column][lane]
};

inline void flash_attention(const inference::Attention& job, const inference::Batch& batch,
                            const inference::QueryTile& tile, float* scratch) {
  FlashAttention(job, batch, tile, scratch).run();
}

}  // namespace opsmith::OPSMITH_ISA
