// How attention is shared out among a GPU's blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <initializer_list>

#include "jobs.hpp"

namespace opsmith::inference {

inline constexpr int kAttentionThreads = 256;
inline constexpr int kLaneElements = 8;
inline constexpr int kFewestLanes = 8;
inline constexpr int kWidestHead = 32 * kLaneElements;
inline constexpr int kMaxTogether = 4;
// The most blocks that a split attention uses in all, and for one head of one token.
inline constexpr int64_t kMaxSplitBlocks = 512;
inline constexpr int64_t kMaxSplits = 32;

// How many keys, and as many values, a lane holds at once. Several heads' sums leave room for half as many.
OPSMITH_INLINE constexpr int keys_held(int64_t element_size, int together) {
  return static_cast<int>((together == 1 ? 16 : 8) / element_size);
}

// A share of a softmax is recorded as a head's weighted sums, then the largest score and the total weight, twice.
OPSMITH_INLINE constexpr int record_floats(int64_t head_size) { return static_cast<int>(head_size) + 4; }

// Equal plans give equal launches.
struct AttentionPlan {
  Type cache_type = Type::kFloat32;
  int lanes_per_key = 0;  // 0 for the kernel that takes any head size
  int together = 1;       // query heads that one block takes: 1, 2 or kMaxTogether
  int splits = 1;

  // A team is the query heads that one block takes.
  OPSMITH_INLINE int teams_per_key(const Heads& heads) const {
    return ceil_div(static_cast<int>(heads.queries) / static_cast<int>(heads.keys), together);
  }
  OPSMITH_INLINE int teams(const Heads& heads) const { return static_cast<int>(heads.keys) * teams_per_key(heads); }

  bool operator==(const AttentionPlan&) const = default;
};

// The most floats that the records of a split attention take, for `tokens` tokens and `blocks` blocks.
inline int64_t split_record_floats(const Heads& heads, int64_t tokens, int64_t blocks) {
  const int64_t together = std::min<int64_t>(heads.group(), kMaxTogether);
  return std::min(tokens * heads.queries * kMaxSplits, blocks * together) * record_floats(heads.size);
}

// For queries that see up to `visible` keys, and a GPU that runs `blocks` blocks at once. Of the `team_sizes` that cost
// the same, the first is taken.
inline AttentionPlan plan_attention(Floats cache, const Heads& heads, int64_t tokens, int64_t visible, int64_t blocks,
                                    std::initializer_list<int> team_sizes) {
  if (heads.size % kLaneElements != 0 || heads.size > kWidestHead || !is_aligned(cache.data, 16)) return {cache.type};
  const int lanes =
      std::max(kFewestLanes, static_cast<int>(std::bit_ceil(static_cast<unsigned>(heads.size / kLaneElements))));
  // Starting a block, or joining shares, costs about as much as this many rounds of keys.
  constexpr int64_t kOverhead = 2;
  AttentionPlan best;
  int64_t least_cost = INT64_MAX;
  for (const int together : team_sizes) {
    AttentionPlan plan{cache.type, lanes, together};
    const int64_t rounds =
        ceil_div<int64_t>(visible, keys_held(size_of(cache.type), together) * kAttentionThreads / lanes);
    const int64_t teams = tokens * plan.teams(heads);
    // Powers of two keep the number of graphs small.
    const auto wanted = static_cast<int64_t>(rounds <= kOverhead ? 1 : std::bit_ceil(static_cast<uint64_t>(rounds)));
    const int64_t splits = std::max<int64_t>(1, std::min({wanted, blocks / teams, kMaxSplits}));
    plan.splits = static_cast<int>(splits);
    const int64_t round_cost = together == kMaxTogether ? 3 : 2;
    const int64_t cost =
        ceil_div(teams, blocks) * (ceil_div(rounds, splits) * round_cost + 2 * kOverhead) + (splits > 1 ? 2 : 0);
    if (cost < least_cost) best = plan;
    least_cost = std::min(least_cost, cost);
    if (heads.group() == 1) break;
  }
  return best;
}

}  // namespace opsmith::inference
