// Which kernels run a step's attention, and how its work is shared among a GPU's blocks. Pure host arithmetic.
#pragma once

#include <algorithm>
#include <bit>

#include "common/gpu_limits.hpp"
#include "stack.hpp"

namespace opsmith::inference {

inline constexpr int kDecodeThreads = 256;  // at most
inline constexpr int kLaneElements = 8;
inline constexpr int kMinLanes = 8;
inline constexpr int kMaxVectorHead = 32 * kLaneElements;
inline constexpr int kMaxMmaHead = 128;
// Keeps the offsets within 16 positions to 32 bits.
inline constexpr int64_t kMaxSlotStride = 1 << 25;
// The most query heads of a GQA group that one block takes.
inline constexpr int kMaxSimtTeam = 4;
inline constexpr int kMaxMmaTeam = 8;
// The shared memory through which a warp of MmaScan streams its keys and values.
inline constexpr int kRingBytes = 16384;
// Split-KV: the most blocks in all, and for one team of one token.
inline constexpr int kMaxSplitBlocks = 512;
inline constexpr int kMaxSplits = 32;

// How many keys, and as many values, a lane of SimtScan holds at once. Several heads' sums leave room for half as many.
OPSMITH_INLINE constexpr int simt_keys_held(int64_t element_size, int team_size) {
  return static_cast<int>((team_size == 1 ? 16 : 8) / element_size);
}

// The tensor-core kernels pad a head with zeros to one of these sizes. Only flash attention has the largest.
OPSMITH_INLINE constexpr int padded_head(int64_t size) {
  return size <= 64 ? 64 : size <= kMaxMmaHead ? kMaxMmaHead : kMaxVectorHead;
}

// Tiles of larger float32 heads would not fit a T4's shared memory.
constexpr int max_flash_head(int64_t operand_size) { return operand_size == 2 ? kMaxVectorHead : kMaxMmaHead; }

// A partial softmax is recorded as a head's weighted sums, then the largest score and the total weight, twice.
OPSMITH_INLINE constexpr int record_floats(int64_t head_size) { return static_cast<int>(head_size) + 4; }

// For the kernel that gives each token blocks of its own. A team is the query heads that one block takes.
struct DecodePlan {
  Type cache_type = Type::kFloat32;
  bool uses_mma = false;
  int threads = kDecodeThreads;
  int lanes = 0;  // that share a head, 8 elements each
  int team_size = 1;
  int splits = 1;

  OPSMITH_INLINE int teams_per_key(const Heads& heads) const {
    return ceil_div(static_cast<int>(heads.queries) / static_cast<int>(heads.keys), team_size);
  }
  OPSMITH_INLINE int teams(const Heads& heads) const { return static_cast<int>(heads.keys) * teams_per_key(heads); }

  bool operator==(const DecodePlan&) const = default;
};

// A step's tokens are its decodes, then its prompts'. Equal plans for decodes alone give equal launches.
struct AttentionPlan {
  // Whether heads move as 16-byte vectors. If not, one slow kernel takes all tokens and the rest here is unused.
  bool is_vectorised = false;
  DecodePlan decode;
  int32_t decodes = 0;
  // Prompts go to flash attention, with operands of this type, or else to the decode kernel token by token.
  int32_t flash_sequences = 0;
  Type flash_type = Type::kFloat32;

  bool operator==(const AttentionPlan&) const = default;
};

// The floats that the records of split-KV take, for up to `blocks` blocks.
inline int64_t split_record_floats(const Heads& heads, int blocks, int max_team) {
  return blocks * std::min<int64_t>(heads.group(), max_team) * record_floats(heads.size);
}

inline int lanes_for(const Heads& heads) {
  return std::max(kMinLanes, static_cast<int>(std::bit_ceil(static_cast<unsigned>(heads.size / kLaneElements))));
}

// Starting a block, or merging splits, costs about as much as this many rounds of keys.
inline constexpr int64_t kOverheadRounds = 2;

// Powers of two keep the number of graphs small.
inline int splits_for(int64_t rounds, int64_t teams, int blocks) {
  const auto wanted =
      static_cast<int64_t>(rounds <= kOverheadRounds ? 1 : std::bit_ceil(static_cast<uint64_t>(rounds)));
  return static_cast<int>(
      std::clamp<int64_t>(std::min(wanted, std::min(blocks, kMaxSplitBlocks) / teams), 1, kMaxSplits));
}

// For `tokens` queries that see up to `visible` keys, on a GPU that runs `blocks` blocks at once.
inline DecodePlan plan_simt_decode(Type cache_type, const Heads& heads, int64_t tokens, int64_t visible, int blocks) {
  DecodePlan best;
  int64_t least_cost = INT64_MAX;
  for (const int team_size : {1, kMaxSimtTeam}) {
    DecodePlan plan{cache_type, false, kDecodeThreads, lanes_for(heads), team_size};
    const int64_t rounds =
        ceil_div<int64_t>(visible, simt_keys_held(size_of(cache_type), team_size) * kDecodeThreads / plan.lanes);
    const int64_t teams = tokens * plan.teams(heads);
    plan.splits = splits_for(rounds, teams, blocks);
    const int64_t round_cost = team_size == 1 ? 2 : 3;
    const int64_t block_cost = ceil_div<int64_t>(rounds, plan.splits) * round_cost + 2 * kOverheadRounds;
    const int64_t cost = ceil_div<int64_t>(teams, blocks) * block_cost + (plan.splits > 1 ? 2 : 0);
    if (cost < least_cost) best = plan;
    least_cost = std::min(least_cost, cost);
    if (heads.group() == 1) break;
  }
  return best;
}

// The warps' rings, then the new key and value and the queries.
inline int mma_decode_bytes(const DecodePlan& plan, const Heads& heads) {
  return plan.threads / 32 * kRingBytes + (2 + plan.team_size) * static_cast<int>(heads.size * sizeof(float));
}

// A block's start and end cost several microseconds, so it gets the most warps with which all blocks run at once. If
// even single warps would not, or have many keys, two end the last wave sooner.
inline DecodePlan plan_mma_decode(Type cache_type, const Heads& heads, int64_t tokens, int64_t visible,
                                  const GpuLimits& gpu) {
  constexpr int64_t kMaxKeysOfOneWarp = 256;
  DecodePlan plan{cache_type, true, 0, lanes_for(heads),
                  static_cast<int>(std::min<int64_t>(heads.group(), kMaxMmaTeam))};
  const int64_t teams = tokens * plan.teams(heads);
  const auto blocks_with = [&](int warps) {
    plan.threads = 32 * warps;
    return gpu.multiprocessors * gpu.resident_blocks(plan.threads, mma_decode_bytes(plan, heads));
  };
  // With larger heads two warps are faster, as one's ring holds half as many keys.
  const bool suits_one =
      heads.size <= 64 && visible <= kMaxKeysOfOneWarp && teams > blocks_with(2) && teams <= blocks_with(1);
  const int warps = teams <= blocks_with(4) ? 4 : suits_one ? 1 : 2;
  const int blocks = blocks_with(warps);
  // A round fills the rings once.
  const int64_t rounds = ceil_div<int64_t>(visible, warps * kRingBytes / (4 * padded_head(heads.size)));
  plan.splits = splits_for(rounds, teams, blocks);
  return plan;
}

inline bool is_vectorised(const Step& step, const Heads& heads) {
  const auto is_cache_aligned = [](const Batch& batch) {
    const KvCache& cache = batch.cache;
    const int64_t strides =
        cache.layer_stride | cache.value_offset | cache.page_stride | cache.head_stride | cache.slot_stride;
    return is_aligned(cache.data.data, 16) && strides * size_of(cache.data.type) % 16 == 0 && cache.slot_stride >= 0 &&
           cache.slot_stride <= kMaxSlotStride;
  };
  return (heads.size | heads.unrotated) % kLaneElements == 0 && heads.size <= kMaxVectorHead &&
         std::all_of(step.batches, step.batches + step.batch_count, is_cache_aligned);
}

inline AttentionPlan plan_attention(const Stack& stack, const Step& step, const GpuLimits& gpu) {
  // Flash attention does not split the keys, so a few queries would leave most of the GPU idle.
  constexpr int64_t kMinFlashTokens = 17;
  constexpr int64_t kMaxSmallKeys = 512;
  const Heads& heads = stack.heads();
  const Batch& batch = step.batches[0];
  const Type type = batch.cache.data.type;
  AttentionPlan plan;
  plan.decodes = batch.decodes;
  plan.is_vectorised = is_vectorised(step, heads);
  if (!plan.is_vectorised) return plan;

  const bool has_mma = type == Type::kFloat16 || (type == Type::kBfloat16 && gpu.architecture >= 80);
  // Flash attention rounds queries and weights to its operands' type, which only a model of that type allows.
  const Type flash_type = has_mma && step.type == type ? type : Type::kFloat32;
  if (heads.size <= max_flash_head(size_of(flash_type)) && step.tokens() - batch.decodes >= kMinFlashTokens) {
    plan.flash_sequences = batch.sequences - batch.decodes;
    plan.flash_type = flash_type;
  }
  const int64_t tokens = plan.flash_sequences > 0 ? std::max(batch.decodes, 1) : step.tokens();
  const int64_t visible = max_visible(stack, step);
  // With a multiprocessor for each query head and few keys, only latency counts, and the FMAs have less of it. But
  // for a full team they would take eight multiprocessors in place of one, on which the next GEMV could be loading.
  const bool is_small =
      heads.group() < kMaxMmaTeam && tokens * heads.queries <= gpu.multiprocessors && visible <= kMaxSmallKeys;
  plan.decode = has_mma && heads.size <= kMaxMmaHead && !is_small
                    ? plan_mma_decode(type, heads, tokens, visible, gpu)
                    : plan_simt_decode(type, heads, tokens, visible, 2 * gpu.multiprocessors);
  return plan;
}

}  // namespace opsmith::inference
