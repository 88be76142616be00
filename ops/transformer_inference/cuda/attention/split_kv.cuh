// What every decode attention shares. A block takes one token, a team of query heads with one key head (GQA), and one
// split of their keys (split-KV):
//
//   stage_heads       the new query, key and value: norm, RoPE, into shared memory
//   a scan            each warp's keys become a record for each head: (Σ weight · value, largest score, Σ weight)
//   Merged            the warps' records become the block's; the splits' merge in the same way
//   append_to_cache   one block of each key head stores the new key and value
//
// A scan takes the token's own key from shared memory, so no block waits for another's write to the cache.
#pragma once

#include "common/online_softmax.cuh"
#include "common/shared_tile.cuh"
#include "cuda/attention/cached_head.cuh"
#include "cuda/attention/plan.hpp"
#include "cuda/attention/rope.cuh"

namespace opsmith::inference {

// A barrier for the first `threads` threads of a block.
__device__ __forceinline__ void synchronize(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// The same object, but read anew, or the compiler would keep its fields in registers throughout a loop.
template <class Object>
__device__ __forceinline__ const Object& reread(const Object& object) {
  return (&object)[opaque(0)];
}

// The heads that a block takes, and which split of their keys. It is the same in every layer.
struct Team {
  int key_head;
  int first_head;
  int heads;
  int split;
  bool is_first;  // of its key head's teams

  __device__ __forceinline__ static Team numbered(int team, int split, const Heads& all, const DecodePlan& plan) {
    const int group = static_cast<int>(all.queries) / static_cast<int>(all.keys);
    const int teams = plan.teams_per_key(all);
    const int within = team % teams * plan.team_size;
    return {team / teams, team / teams * group + within, min(plan.team_size, group - within), split, within == 0};
  }
};

// Where a token stands in its batch.
struct QueryPlace {
  int token;
  int sequence;
  int query;  // of the sequence's in this step
  int position;
  bool is_cached;  // whether an earlier kernel has stored its key and value, as it does for a prompt's

  __device__ __forceinline__ static QueryPlace of(const Batch& batch, int token) {
    if (token < batch.decodes) return {token, token, 0, batch.length(token) - 1, false};
    const int sequence = batch.sequence_of(token);
    const int query = token - batch.first_token(sequence);
    return {token, sequence, query, batch.past(sequence) + query, true};
  }
};

// A block's part of a layer's attention, and the thread's number in it.
struct KeySplit : Team, QueryPlace {
  unsigned thread;
  int threads;
  int size;   // of a head
  int begin;  // key; a split with no keys has begin >= end
  int end;
  int end_of_cached;  // less than `end` if the last key is the token's own, which is staged
  CachedHead cached;

  __device__ __forceinline__ KeySplit(const Attention& job, const Batch& batch, const Team& team, int splits,
                                      const QueryPlace& place, unsigned thread_index, int thread_count)
      : Team(team),
        QueryPlace(place),
        thread(thread_index),
        threads(thread_count),
        size(static_cast<int>(job.heads.size)),
        begin(batch.first_visible(position, job.scoring.window)),
        end(batch.end_of_visible(position)),
        cached(batch, job.layer, sequence, key_head) {
    if (splits > 1) {
      const int keys = ceil_div(end - begin, splits);
      begin += split * keys;
      end = min(end, begin + keys);
    }
    end_of_cached = is_cached || begin >= end ? end : min(end, position);
  }

  __device__ __forceinline__ int warps() const { return threads / kWarpSize; }
  __device__ __forceinline__ bool has_staged_key() const { return end_of_cached < end; }

  __device__ __forceinline__ int64_t mask_row(const Mask& mask, int head) const {
    return mask.row(sequence, first_head + min(head, heads - 1), query);
  }
};

// A block's shared memory: the new key and value, the team's queries, and the records, [heads][warps].
struct DecodeRoom {
  float* key;
  int size;
  int team_size;

  OPSMITH_INLINE static int floats(const DecodePlan& plan, int size) {
    return (2 + plan.team_size) * size + plan.team_size * (plan.threads / kWarpSize) * record_floats(size);
  }

  __device__ __forceinline__ float* value() const { return key + size; }
  __device__ __forceinline__ float* query(int head) const { return key + (2 + head) * size; }
  __device__ __forceinline__ float* record(int head, int warp, int warps) const {
    return query(team_size) + (head * warps + warp) * record_floats(size);
  }
};

// load(head, place) gives a lane its HeadSlice. Ends with a barrier.
template <class Load>
__device__ __forceinline__ void stage_heads(const Attention& job, const KeySplit& own, int lanes,
                                            const DecodeRoom& room, Load load) {
  using Of = HeadTransform::Of;
  const SlicePlace place(job.heads, lanes, own.thread);
  const int shift = __ffs(lanes) - 1;
  const int count = 2 + own.heads;
#pragma unroll 1
  for (int first = own.thread / kWarpSize * kWarpSize >> shift; first < count; first += own.threads >> shift) {
    const int wanted = first + (own.thread % kWarpSize >> shift);
    const int index = min(wanted, count - 1);
    const HeadTransform transform(job, own.token, place);
    HeadSlice slice = load(index < 2 ? job.key_of(own.token, own.key_head) + index * job.heads.key_width()
                                     : job.query_of(own.token, own.first_head + index - 2),
                           place);
    transform.apply(slice, index == 0 ? Of::kKey : index == 1 ? Of::kValue : Of::kQuery);
    if (wanted < count) place.store({room.key + index * own.size}, slice);
  }
  synchronize(own.threads);
}

// By the block's last threads, which have the least else to do.
__device__ __forceinline__ void append_to_cache(const KeySplit& own, Type cache_type, const DecodeRoom& room) {
  if (!own.is_first || !own.has_staged_key()) return;
#pragma unroll 1
  for (int index = 4 * (own.threads - 1 - own.thread); index < 2 * own.size; index += 4 * own.threads) {
    const bool is_value = index >= own.size;
    store_quad<true>({own.cached.key(own.end_of_cached) + (is_value ? own.cached.value_offset() : 0), cache_type},
                     is_value ? index - own.size : index, 4, load_quad<true>(room.key + index, 4));
  }
}

// The records of one head, `stride` floats apart, whose sums take `size` floats.
struct Records {
  const float* first;
  int count;
  int size;
  int stride = record_floats(size);
};

// One element of a head or four, over several records. Another block's are read past the L1 cache.
template <int Width>
struct Merged {
  using Values = std::conditional_t<Width == 1, float, Quad>;

  float largest = kLowestScore;
  float total = 0;

  template <bool OfOtherBlocks = false>
  __device__ __forceinline__ Merged(const Records& records, int element, std::bool_constant<OfOtherBlocks> = {}) {
    const auto read = [&]<class Vector>(Vector, int index, int offset) {
      const auto* from = reinterpret_cast<const Vector*>(records.first + index * records.stride + offset);
      return OfOtherBlocks ? __ldcg(from) : *from;
    };
    constexpr int kInFlight = Width == 1 ? 8 : OfOtherBlocks ? 4 : 1;
    // One element's time is all latency, and with the largest score known, no record waits for the one before.
    constexpr bool kIsOnline = Width > 1;
#pragma unroll kInFlight
    for (int index = 0; !kIsOnline && index < records.count; ++index)
      largest = fmaxf(largest, read(float{}, index, records.size));
#pragma unroll kInFlight
    for (int index = 0; index < records.count; ++index) {
      const auto part = reinterpret_bits<Sums>(read(std::conditional_t<Width == 1, float, float4>{}, index, element));
      const float2 ending = read(float2{}, index, records.size);
      const float raised = kIsOnline ? fmaxf(largest, ending.x) : largest;
      const float keep = kIsOnline ? power<Base::kE>(largest - raised) : 1.0F;
      const float weight = power<Base::kE>(ending.x - raised);
      largest = raised;
      total = total * keep + ending.y * weight;
#pragma unroll
      for (int at = 0; at < Width; ++at) sums_.at[at] = sums_.at[at] * keep + part.at[at] * weight;
    }
  }

  __device__ __forceinline__ Values means() const {
    const float scale = weighted_mean(1, total);
    Sums scaled = sums_;
#pragma unroll
    for (float& sum : scaled.at) sum *= scale;
    return reinterpret_bits<Values>(scaled);
  }

  // Calls write(index, values) for these elements' places in a record of their own.
  template <class Write>
  __device__ __forceinline__ void record(int size, int element, Write write) const {
    write(element, reinterpret_bits<Values>(sums_));
    if (element >= record_floats(0)) return;
    Sums ending;
#pragma unroll
    for (int at = 0; at < Width; ++at) ending.at[at] = (element + at) % 2 == 0 ? largest : total;
    write(size + element, reinterpret_bits<Values>(ending));
  }

 private:
  struct Sums {
    float at[Width];
  };
  Sums sums_{};
};

// Calls body(head, element, merged) for each element of the team's heads, from the records that a SimtScan left.
template <class Body>
__device__ __forceinline__ void for_each_merged(const KeySplit& own, const DecodeRoom& room, Body body) {
  const int size = own.size;
  for (int index = own.thread; index < own.heads * size; index += own.threads) {
    const int head = index < size ? 0 : index / size;
    const int element = index - head * size;
    constexpr int kWarps = kDecodeThreads / kWarpSize;
    body(head, element, Merged<1>({room.record(head, 0, kWarps), kWarps, size}, element));
  }
}

}  // namespace opsmith::inference
