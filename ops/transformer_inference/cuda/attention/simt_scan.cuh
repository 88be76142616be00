// Decode attention's pass over the keys in float32 FMAs, for any cache type and heads of up to 256, by kDecodeThreads
// threads. `lanes` neighbouring lanes share a key, 8 elements each, and hold a run of keys and values in registers.
// Keys are taken from the last one back, a round at a time.
#pragma once

#include "cuda/attention/split_kv.cuh"

namespace opsmith::inference {

// A lane's share of an online softmax. The largest score is common to the warp.
struct LaneSoftmax {
  float largest = kLowestScore;
  float total = 0;
  float sums[kLaneElements] = {};

  // The `lanes` lanes of a key each bring a part of its score.
  template <class Element, int Keys>
  __device__ __forceinline__ void absorb(float (&scores)[Keys], const Packet<Element, kLaneElements> (&values)[Keys],
                                         int lanes) {
#pragma unroll
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      if (offset >= kMinLanes && offset >= lanes) break;
#pragma unroll
      for (float& score : scores) score += __shfl_xor_sync(kAllLanes, score, offset);
    }
    float raised = largest;
#pragma unroll
    for (const float score : scores) raised = fmaxf(raised, score);
    raised = reduce_lanes(raised, Max{}, kMinLanes);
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

  // Adds up the warp's keys into a record for a head of `size`.
  __device__ __forceinline__ void record(float* to, int size, int lanes, int lane) {
#pragma unroll
    for (int offset = kMinLanes; offset < kWarpSize; offset *= 2) {
      if (offset < lanes) continue;
      total += __shfl_xor_sync(kAllLanes, total, offset);
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, offset);
    }
    const int element = lane * kLaneElements;
    if (element < size) {
      store_quad<true>({to}, element, 4, {sums[0], sums[1], sums[2], sums[3]});
      store_quad<true>({to}, element + 4, 4, {sums[4], sums[5], sums[6], sums[7]});
    }
    if (element == 0) store_quad<true>({to}, size, 4, {largest, total, largest, total});
  }
};

template <class Element, int TeamSize, int Held = simt_keys_held(sizeof(Element), TeamSize)>
class SimtScan {
 public:
  // Four heads over a 16-bit cache would spill with fewer.
  static constexpr int kRegisters = TeamSize > 1 && sizeof(Element) == 2 ? 255 : 128;

  // Starts to load cached keys, so make it before waiting for the queries.
  __device__ __forceinline__ SimtScan(const Mask& mask, const KeySplit& own, int lanes)
      : mask_(mask), own_(own), lanes_(lanes), member_(own.thread & (lanes - 1)) {
    const int shift = __ffs(lanes) - 1;
    groups_ = kDecodeThreads >> shift;
    group_ = own.thread >> shift;
    load(own.end);
    prefetch(own.end - round_keys(), kRoundsAhead - 1);
  }

  // Leaves the warps' records in `room`, and ends with a barrier.
  __device__ __forceinline__ void run(const DecodeRoom& room, float scale) {
    const int size = own_.size;
    if (own_.has_staged_key() && group_ == 0 && element() < size) {
      keys_[0] = Stored::rounded(Wide::load(room.key + element()));
      values_[0] = Stored::rounded(Wide::load(room.value() + element()));
    }
    LaneSoftmax softmax[TeamSize];
    for (int top = own_.end; top > own_.begin;) {
#pragma unroll
      for (int head = 0; head < TeamSize; ++head) {
        // Lanes past the head's end read its last packet, against keys of zero.
        const Wide query = Wide::load(room.query(min(head, own_.heads - 1)) + min(element(), size - kLaneElements));
        float scores[Held];
#pragma unroll
        for (int held = 0; held < Held; ++held)
          scores[held] = dot(query, keys_[held]) * scale + (member_ == held ? biases_[head] : 0.0F);
        softmax[head].absorb(scores, values_, lanes_);
      }
      top -= round_keys();
      if (top <= own_.begin) break;
      load(top);
      prefetch(top - (kRoundsAhead - 1) * round_keys(), 1);
    }
#pragma unroll
    for (int head = 0; head < TeamSize; ++head) {
      softmax[head].record(room.record(head, own_.thread / kWarpSize, kDecodeThreads / kWarpSize), size, lanes_,
                           own_.thread % kWarpSize);
    }
    synchronize(kDecodeThreads);
  }

 private:
  using Wide = Packet<float, kLaneElements>;
  using Stored = Packet<Element, kLaneElements>;
  static constexpr int kRoundsAhead = TeamSize == 1 ? 2 : 4;

  __device__ __forceinline__ int element() const { return member_ * kLaneElements; }
  __device__ __forceinline__ int round_keys() const { return Held * groups_; }
  __device__ __forceinline__ int key_at(int top, int held) const { return top - 1 - group_ * Held - held; }

  __device__ __forceinline__ static float dot(const Wide& query, const Stored& key) {
    float sum = 0;
#pragma unroll
    for (int index = 0; index < kLaneElements; ++index) sum += query[index] * key[index];
    return sum;
  }

  __device__ __forceinline__ void prefetch(int top, int rounds) const {
    own_.cached.prefetch(max(own_.begin, top - rounds * round_keys()), top, own_.size * sizeof(Element), own_.thread,
                         kDecodeThreads);
  }

  __device__ __forceinline__ void load(int top) {
    // A run lies in at most two pages, so two lookups serve it. Each gives the address that the run's last key would
    // have in that page.
    const int last = key_at(top, 0);
    const int first = max(key_at(top, Held - 1), own_.begin);
    const unsigned stride = own_.cached.slot_stride();
    const char* upper = own_.cached.key(last, last >= first) + element() * sizeof(Element);
    const char* lower = own_.cached.key(first, last >= first) + element() * sizeof(Element) + (last - first) * stride;
    const int count = element() < own_.size ? last + 1 - first : 0;
#pragma unroll
    for (int held = 0; held < Held; ++held) {
      const bool is_valid = held < count && (held > 0 || last < own_.end_of_cached);
      const char* row = (held <= own_.cached.slot(last) ? upper : lower) - held * stride;
      const auto part = [&](int64_t offset) {
        return is_valid ? Stored::load(reinterpret_cast<const Element*>(row + offset)) : Stored{};
      };
      keys_[held] = part(0);
      values_[held] = part(own_.cached.value_offset());
    }
    const int key = key_at(top, member_);
    const Mask& mask = reread(mask_);
#pragma unroll
    for (int head = 0; head < TeamSize; ++head)
      biases_[head] = member_ < Held && key >= own_.begin ? mask.bias(own_.mask_row(mask, head), key) : -INFINITY;
  }

  const Mask& mask_;
  const KeySplit& own_;
  int lanes_;
  int groups_;
  int group_;
  int member_;
  Stored keys_[Held];
  Stored values_[Held];
  float biases_[TeamSize];  // of the group's key number `member_`
};

}  // namespace opsmith::inference
