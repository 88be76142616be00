// What one block does of attention: a few query heads of one token, over a share of their common keys. It is for heads
// of whole 8-element packets, and for the first kAttentionThreads threads of a block.
#pragma once

#include "cuda/softmax.cuh"

namespace opsmith::inference {

inline constexpr int kAttentionWarps = kAttentionThreads / kWarpSize;

__device__ __forceinline__ void synchronize_attention_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kAttentionThreads) : "memory");
}

// A warp norms a head, if there is a norm, and turns it, if there are turns.
__device__ __forceinline__ void alter_head(float* head, int size, const Norm& norm, const float* turns, int lane) {
  if (norm.weight) {
    float squares = 0;
    for (int index = lane; index < size; index += kWarpSize) squares += head[index] * head[index];
    const float scale = norm.scale(reduce_lanes(squares, Sum{}));
    for (int index = lane; index < size; index += kWarpSize) head[index] *= scale * norm.weight.get(index);
    __syncwarp();
  }
  for (int low = lane; turns != nullptr && low < size / 2; low += kWarpSize) {
    const int high = low + size / 2;
    const float2 pair{head[low], head[high]};
    head[low] = pair.x * turns[low] - pair.y * turns[high];
    head[high] = pair.y * turns[low] + pair.x * turns[high];
  }
}

// The heads that a block takes, and which share of their keys. It is the same in every layer.
struct Team {
  int key_head;
  int first_head;
  int heads;
  int split;

  __device__ __forceinline__ static Team numbered(int team, int split, const Heads& all, const AttentionPlan& plan) {
    const int group = static_cast<int>(all.queries) / static_cast<int>(all.keys);
    const int teams = plan.teams_per_key(all);
    const int within = team % teams * plan.together;
    return {team / teams, team / teams * group + within, min(plan.together, group - within), split};
  }
};

// A block's part of a layer's work, and the thread's number in it.
struct KeyShare : Team {
  unsigned thread;
  int sequence;
  int query;
  int begin;  // key
  int end;

  __device__ __forceinline__ KeyShare(const Attention& job, const History& history, const Team& team, int splits,
                                      int token, unsigned thread_index)
      : Team(team),
        thread(thread_index),
        sequence(token / static_cast<int>(job.queries)),
        query(token % static_cast<int>(job.queries)),
        begin(static_cast<int>(job.first_visible(history, query))),
        end(static_cast<int>(job.end_of_visible(history, query))) {
    if (splits == 1) return;
    const int keys = ceil_div(end - begin, splits);
    begin += split * keys;
    end = end < begin + keys ? end : begin + keys;
  }

  __device__ __forceinline__ Floats cached(const Attention& job, const History& history, int half) const {
    return history.cache + job.cache_offset(history.capacity, half, sequence, key_head);
  }
};

// The new tokens, normed and turned. A team's queries follow one another.
struct NewHeads {
  const float* queries;
  const float* keys;  // the first token's
  const float* values;
  int token_stride;
};

// The floats of shared memory that a block needs for its warps' records, and for stage_heads.
OPSMITH_INLINE constexpr int warp_record_floats(int together, int size) {
  return together * kAttentionWarps * record_floats(size);
}
OPSMITH_INLINE constexpr int staged_floats(int together, int size) { return (together + 2) * size; }

// For a step of one query: a warp brings each head into shared memory with `load`, and alters it there.
template <class Load>
__device__ __forceinline__ NewHeads stage_heads(const Attention& job, const KeyShare& share, float* staged, Load load) {
  const int size = static_cast<int>(job.heads.size);
  const int warp = share.thread / kWarpSize;
  if (warp < 2 + share.heads) {
    const float* from = warp < 2 ? job.key_of(share.sequence, 0, share.key_head) + warp * job.heads.key_width()
                                 : job.query_of(share.sequence, 0, share.first_head + warp - 2);
    float* head = staged + warp * size;
    for (int index = share.thread % kWarpSize * 4; index < size; index += kWarpSize * 4)
      store_quad<true>({head}, index, 4, load(from + index));
    if (warp != 1 && job.alters_heads()) {
      const Scoring& scoring = job.scoring;
      const Norm norm{warp == 0 ? scoring.key_norm.weight : scoring.query_norm.weight,
                      {},
                      size,
                      warp == 0 ? scoring.key_norm.epsilon : scoring.query_norm.epsilon};
      __syncwarp();
      alter_head(head, size, norm, job.turns == nullptr ? nullptr : job.turns + share.sequence * size,
                 share.thread % kWarpSize);
    }
  }
  synchronize_attention_threads();
  return {staged + 2 * size, staged, staged + size, 0};
}

// `lanes` neighbouring lanes share a key. Keys are taken from the last one back, a round at a time. New ones come from
// the product's output, so no block waits for another's write to the cache.
template <class Element, int Together>
class KeyScan {
 public:
  // Starts to load the past, so call it before waiting for the queries.
  __device__ __forceinline__ KeyScan(const Attention& job, const History& history, const KeyShare& share, int lanes)
      : history_(history),
        share_(share),
        cached_keys_(share.cached(job, history, 0).as<Element>()),
        cached_values_(share.cached(job, history, 1).as<Element>()),
        size_(static_cast<int>(job.heads.size)),
        lanes_(lanes),
        member_(share.thread & (lanes - 1)) {
    const int shift = __ffs(lanes) - 1;
    groups_ = kAttentionThreads >> shift;
    group_ = share.thread >> shift;
    load_past(share.end);
    for (int round = 1; round < kRoundsAhead; ++round) prefetch(share.end - round * kHeld * groups_);
  }

  // Leaves each warp's record of each head in `records`, [heads][warps], and ends with a barrier.
  __device__ __forceinline__ void run(const NewHeads& fresh, float scale, float* records) {
    Softmax softmax[Together];
    for (int top = share_.end; top > share_.begin;) {
      if (top > past()) load_new(fresh, top);
#pragma unroll
      for (int head = 0; head < Together; ++head) {
        // Lanes past the head's end read its last packet, against keys of zero.
        const Wide query =
            Wide::load(fresh.queries + min(head, share_.heads - 1) * size_ + min(element(), size_ - kLaneElements));
        float scores[kHeld];
#pragma unroll
        for (int held = 0; held < kHeld; ++held)
          scores[held] = dot(query, keys_[held]) * scale + (member_ == held ? biases_[head] : 0.0F);
        softmax[head].absorb(scores, values_, lanes_);
      }
      top -= kHeld * groups_;
      if (top <= share_.begin) break;
      load_past(top);
      prefetch(top - (kRoundsAhead - 1) * kHeld * groups_);
    }
#pragma unroll
    for (int head = 0; head < Together; ++head) {
      softmax[head].record(records + (head * kAttentionWarps + share_.thread / kWarpSize) * record_floats(size_), size_,
                           lanes_, share_.thread % kWarpSize);
    }
    synchronize_attention_threads();
  }

 private:
  using Wide = Packet<float, kLaneElements>;
  using Stored = Packet<Element, kLaneElements>;
  static constexpr int kHeld = keys_held(sizeof(Element), Together);
  static constexpr int kRoundsAhead = Together == 1 ? 2 : 4;

  __device__ __forceinline__ int past() const { return static_cast<int>(history_.past); }
  __device__ __forceinline__ int element() const { return member_ * kLaneElements; }
  __device__ __forceinline__ int key_at(int top, int held) const { return top - 1 - held * groups_ - group_; }

  __device__ __forceinline__ static float dot(const Wide& query, const Stored& key) {
    float sum = 0;
#pragma unroll
    for (int index = 0; index < kLaneElements; ++index) sum += query[index] * key[index];
    return sum;
  }

  __device__ __forceinline__ void prefetch(int top) const {
    const int below = (share_.thread + 1) * static_cast<int>(128 / sizeof(Element));
    if (below > min(kHeld * groups_, top - share_.begin) * int64_t{size_}) return;
    prefetch_to_l2(cached_keys_ + int64_t{top} * size_ - below);
    prefetch_to_l2(cached_values_ + int64_t{top} * size_ - below);
  }

  __device__ __forceinline__ void load_past(int top) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      const int key = key_at(top, held);
      const bool valid = key >= share_.begin && key < past() && element() < size_;
      keys_[held] = valid ? Stored::load(cached_keys_ + int64_t{key} * size_ + element()) : Stored{};
      values_[held] = valid ? Stored::load(cached_values_ + int64_t{key} * size_ + element()) : Stored{};
    }
    const int key = key_at(top, member_);
#pragma unroll
    for (int head = 0; head < Together; ++head) {
      const int64_t row =
          history_.mask.row(share_.sequence, share_.first_head + min(head, share_.heads - 1), share_.query);
      biases_[head] = member_ < kHeld && key >= share_.begin ? history_.mask.bias(row, key) : -INFINITY;
    }
  }

  // Every team of a key head stores the same values for its own token.
  __device__ __forceinline__ void load_new(const NewHeads& fresh, int top) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (top - held * groups_ <= past()) break;
      const int key = key_at(top, held);
      if (key < max(share_.begin, past()) || element() >= size_) continue;
      const int64_t from = int64_t{key - past()} * fresh.token_stride + element();
      const Stored new_key = keys_[held] = Stored::rounded(Wide::load(fresh.keys + from));
      const Stored new_value = values_[held] = Stored::rounded(Wide::load(fresh.values + from));
      if (key != past() + share_.query) continue;
      new_key.store(cached_keys_ + int64_t{key} * size_ + element());
      new_value.store(cached_values_ + int64_t{key} * size_ + element());
    }
  }

  const History& history_;
  const KeyShare& share_;
  Element* cached_keys_;
  Element* cached_values_;
  int size_;
  int lanes_;
  int groups_;
  int group_;
  int member_;
  Stored keys_[kHeld];
  Stored values_[kHeld];
  float biases_[Together];  // of the group's key number `member_`
};

// Calls body(head, element, merged) for each element of the block's heads, from what KeyScan::run left.
template <class Body>
__device__ __forceinline__ void for_each_merged(const KeyShare& share, int size, const float* records, Body body) {
  for (int index = share.thread; index < share.heads * size; index += kAttentionThreads) {
    const int head = index < size ? 0 : index / size;
    const int element = index - head * size;
    body(head, element, Merged(records + warp_record_floats(head, size), kAttentionWarps, size, element));
  }
}

}  // namespace opsmith::inference
