// Attention of a few new tokens over the cache. A block takes one head of one token, or over a long context a share of
// its keys; the last block of a head to finish then joins the shares.
//
// Softmax is kept as (largest score, total weight, weighted sum of values), which can be merged in any grouping.
#include <algorithm>
#include <bit>

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/kernels.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLaneElements = 8;
constexpr int kFewestLanes = 8;
constexpr int kWidestHead = kWarpSize * kLaneElements;

// How many keys, and as many values, a lane holds at once: 64 registers' worth.
constexpr int keys_held(int64_t element_size) { return static_cast<int>(16 / element_size); }

using Wide = Packet<float, kLaneElements>;

// The query that a block serves, and where its head lies in the cache.
template <class Element>
struct Place {
  int64_t sequence;
  int query;
  int head;
  Element* keys;
  Element* values;
  int64_t mask_row;
  int visible_new;
  float* out;

  __device__ __forceinline__ Place(const Attention& job, const History& history)
      : sequence(blockIdx.z / static_cast<unsigned>(job.queries)),
        query(blockIdx.z % static_cast<unsigned>(job.queries)),
        head(blockIdx.y),
        keys(history.cache.as<Element>() + job.cache_offset(history.capacity, 0, sequence, head)),
        values(history.cache.as<Element>() + job.cache_offset(history.capacity, 1, sequence, head)),
        mask_row(history.mask.row(sequence, head, query)),
        visible_new(history.mask.causal() ? query + 1 : static_cast<int>(job.queries)),
        out(job.out + blockIdx.z * job.width() + head * job.head_size) {}
};

// A lane's share of a running softmax. The largest score is common to the warp.
struct Softmax {
  float largest = kLowestScore;
  float total = 0;
  float sums[kLaneElements] = {};

  // The lanes of a key each bring a part of its score.
  template <class Element, int Keys>
  __device__ __forceinline__ void absorb(float (&scores)[Keys], const Packet<Element, kLaneElements> (&values)[Keys],
                                         int lanes) {
#pragma unroll
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      if (offset >= kFewestLanes && offset >= lanes) break;
#pragma unroll
      for (float& score : scores) score += __shfl_xor_sync(kAllLanes, score, offset);
    }
    float raised = largest;
#pragma unroll
    for (const float score : scores) raised = fmaxf(raised, score);
    raised = reduce_lanes(raised, Max{}, kFewestLanes);
    const float keep = __expf(largest - raised);
    largest = raised;
    total *= keep;
#pragma unroll
    for (float& sum : sums) sum *= keep;
#pragma unroll
    for (int key = 0; key < Keys; ++key) {
      const float weight = __expf(scores[key] - largest);
      total += weight;
#pragma unroll
      for (int index = 0; index < kLaneElements; ++index) sums[index] += weight * values[key][index];
    }
  }

  // Adds up the warp's keys.
  __device__ __forceinline__ void gather(int lanes) {
#pragma unroll
    for (int offset = kFewestLanes; offset < kWarpSize; offset *= 2) {
      if (offset < lanes) continue;
      total += __shfl_xor_sync(kAllLanes, total, offset);
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, offset);
    }
  }
};

template <class Element>
__device__ __forceinline__ float dot(const Wide& query, const Packet<Element, kLaneElements>& key) {
  float sum = 0;
#pragma unroll
  for (int index = 0; index < kLaneElements; ++index) sum += query[index] * key[index];
  return sum;
}

struct Merged {
  float largest = kLowestScore;
  float total = 0;
  float sum = 0;
};

// Merges `count` records of `size` weighted sums, the largest score and the total weight, for one element.
template <class Float>
__device__ __forceinline__ Merged merge(const Float* records, int count, int size, int element) {
  Merged merged;
#pragma unroll 8
  for (int index = 0; index < count; ++index)
    merged.largest = fmaxf(merged.largest, records[index * (size + 2) + size]);
#pragma unroll 8
  for (int index = 0; index < count; ++index) {
    const Float* record = records + index * (size + 2);
    const float weight = __expf(record[size] - merged.largest);
    merged.total += weight * record[size + 1];
    merged.sum += weight * record[element];
  }
  return merged;
}

// For heads of whole 8-element packets. `lanes` neighbouring lanes share a key. Past keys are loaded before the kernel
// that makes the query has finished; new ones come from its output, so no block waits for another's write to the cache.
template <class Element>
__global__ void __launch_bounds__(kThreads, 2)
    attend(const __grid_constant__ Attention job, const AttentionState state, int lanes) {
  using Stored = Packet<Element, kLaneElements>;
  constexpr int kHeld = keys_held(sizeof(Element));
  __shared__ float of_warps[kWarps * (kWidestHead + 2)];
  let_next_kernel_start();

  const History history = *state.history;
  const Place<Element> place(job, history);
  const int size = static_cast<int>(job.head_size);
  const int past = static_cast<int>(history.past);
  const int groups = kThreads / lanes;
  const int group = threadIdx.x / lanes;
  const int member = threadIdx.x % lanes;
  const int element = member * kLaneElements;
  const int visible = past + place.visible_new;
  const int share = ceil_div<int>(visible, gridDim.x);
  const int begin = blockIdx.x * share;
  const int end = min(visible, begin + share);

  // Keys are taken from the last one back, a round at a time, so that the new ones fall in the first places.
  const auto key_at = [&](int top, int held) { return top - 1 - held * groups - group; };
  Stored keys[kHeld];
  Stored values[kHeld];
  float bias;  // of the group's key number `member`
  const auto load_past = [&](int top) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      const int key = key_at(top, held);
      const bool valid = key >= begin && key < past && element < size;
      keys[held] = valid ? Stored::load(place.keys + int64_t{key} * size + element) : Stored{};
      values[held] = valid ? Stored::load(place.values + int64_t{key} * size + element) : Stored{};
    }
    const int64_t next =
        int64_t{top - kHeld * groups} * size - (threadIdx.x + 1) * static_cast<int>(128 / sizeof(Element));
    if (next >= int64_t{begin} * size) {
      prefetch_to_l2(place.keys + next);
      prefetch_to_l2(place.values + next);
    }
    const int key = key_at(top, member);
    bias = member < kHeld && key >= begin ? history.mask.bias(place.mask_row, key) : -INFINITY;
  };
  const float* first_new = job.query_of(place.sequence, 0, place.head) + min(element, size - kLaneElements);
  const int64_t width = job.width();
  const auto load_new = [&](int top) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (top - held * groups <= past) break;
      const int key = key_at(top, held);
      if (key < max(begin, past) || element >= size) continue;
      const float* from = first_new + (key - past) * 3 * width;
      const Stored new_key = keys[held] = Stored::rounded(Wide::load(from + width));
      const Stored new_value = values[held] = Stored::rounded(Wide::load(from + 2 * width));
      if (key != past + place.query) continue;
      new_key.store(place.keys + int64_t{key} * size + element);
      new_value.store(place.values + int64_t{key} * size + element);
    }
  };
  load_past(end);
  wait_for_earlier_kernels();

  // Lanes past the head's end read its last packet, against keys of zero.
  const Wide query = Wide::load(first_new + place.query * 3 * width);
  Softmax softmax;
  for (int top = end; top > begin;) {
    load_new(top);
    float scores[kHeld];
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      scores[held] = dot(query, keys[held]) * job.scale + (member == held ? bias : 0.0F);
    softmax.absorb(scores, values, lanes);
    top -= kHeld * groups;
    if (top > begin) load_past(top);
  }

  softmax.gather(lanes);
  if (threadIdx.x % kWarpSize < lanes && element < size) {
    float* record = of_warps + threadIdx.x / kWarpSize * (size + 2);
#pragma unroll
    for (int index = 0; index < kLaneElements; ++index) record[element + index] = softmax.sums[index];
    if (member == 0) {
      record[size] = softmax.largest;
      record[size + 1] = softmax.total;
    }
  }
  __syncthreads();
  const bool owns_element = threadIdx.x < size;
  Merged merged;
  if (owns_element) merged = merge(of_warps, kWarps, size, threadIdx.x);

  if (gridDim.x > 1) {
    const int64_t slot = int64_t{blockIdx.z} * gridDim.y + blockIdx.y;
    float* records = state.partials + slot * gridDim.x * (size + 2);
    float* record = records + blockIdx.x * (size + 2);
    if (owns_element) record[threadIdx.x] = merged.sum;
    if (threadIdx.x == 0) {
      record[size] = merged.largest;
      record[size + 1] = merged.total;
    }
    __threadfence();
    __syncthreads();
    // The count wraps to zero with the last arrival.
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(state.arrivals + slot, gridDim.x - 1) == gridDim.x - 1)) return;
    __threadfence();
    if (owns_element) merged = merge<volatile float>(records, gridDim.x, size, threadIdx.x);
  }
  if (owns_element) place.out[threadIdx.x] = weighted_mean(merged.sum, merged.total);
}

// For any head size and alignment. Takes the keys kThreads at a time, and keeps its sums in the output.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    attend_any(const __grid_constant__ Attention job, const AttentionState state) {
  __shared__ float weights[kThreads];
  wait_for_earlier_kernels();
  const History history = *state.history;
  const Place<Element> place(job, history);
  const int64_t size = job.head_size;
  const float* query = job.query_of(place.sequence, place.query, place.head);
  const auto read = [&](const Element* cached, int part, int64_t key, int64_t element) {
    if (key < history.past) return widen(cached[key * size + element]);
    return widen(
        round_to<Element>(job.query_of(place.sequence, key - history.past, place.head)[part * job.width() + element]));
  };

  for (int64_t element = threadIdx.x; element < size; element += kThreads) {
    const int64_t own = (history.past + place.query) * size + element;
    place.keys[own] = round_to<Element>(query[job.width() + element]);
    place.values[own] = round_to<Element>(query[2 * job.width() + element]);
    place.out[element] = 0;
  }
  const int64_t visible = history.past + place.visible_new;
  float largest = kLowestScore;
  float total = 0;
  for (int64_t first = 0; first < visible; first += kThreads) {
    const int64_t key = first + threadIdx.x;
    float score = -INFINITY;
    if (key < visible) {
      float sum = 0;
      for (int64_t element = 0; element < size; ++element) sum += query[element] * read(place.keys, 1, key, element);
      score = sum * job.scale + history.mask.bias(place.mask_row, key);
    }
    const float raised = fmaxf(largest, reduce_block(score, Max{}, kLowestScore));
    const float keep = __expf(largest - raised);
    largest = raised;
    weights[threadIdx.x] = __expf(score - largest);
    total = total * keep + reduce_block(weights[threadIdx.x], Sum{});
    for (int64_t element = threadIdx.x; element < size; element += kThreads) {
      float sum = place.out[element] * keep;
      for (int index = 0; index < kThreads && first + index < visible; ++index)
        sum += weights[index] * read(place.values, 2, first + index, element);
      place.out[element] = sum;
    }
  }
  for (int64_t element = threadIdx.x; element < size; element += kThreads)
    place.out[element] = weighted_mean(place.out[element], total);
}

}  // namespace

AttentionPlan plan_attention(const Launcher& launcher, const History& history, int64_t tokens, int64_t heads,
                             int64_t head_size) {
  const Type type = history.cache.type;
  if (head_size % kLaneElements != 0 || head_size > kWidestHead || !history.cache.aligned_to(16 / size_of(type)))
    return {type, 0, 1};
  const int lanes = std::max<int>(kFewestLanes, std::bit_ceil(static_cast<unsigned>(head_size / kLaneElements)));
  const int64_t rounds = ceil_div<int64_t>(history.past + 1, keys_held(size_of(type)) * kThreads / lanes);
  // Joining the shares costs about as much as a second round. Powers of two keep the number of graphs small.
  const int64_t wanted = rounds <= 2 ? 1 : std::bit_ceil(static_cast<uint64_t>(rounds));
  const int64_t room = std::min<int64_t>(2 * launcher.multiprocessors, kMostSplitBlocks) / (tokens * heads);
  return {type, lanes, static_cast<int>(std::max<int64_t>(1, std::min({wanted, room, kMostSplits})))};
}

void launch_attention(const Launcher& launcher, const Attention& job, const AttentionPlan& plan,
                      const AttentionState& state) {
  const Grid grid{dim3(plan.splits, job.heads, job.sequences * job.queries), kThreads};
  with_element(plan.cache_type, [&](auto element) {
    if (plan.lanes_per_key == 0) return launcher.overlapped(attend_any<decltype(element)>, grid, job, state);
    launcher.overlapped(attend<decltype(element)>, grid, job, state, plan.lanes_per_key);
  });
}

}  // namespace opsmith::inference
