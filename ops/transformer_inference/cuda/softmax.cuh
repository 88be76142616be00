// Softmax as (largest score, total weight, weighted sum of values), which can be merged in any grouping.
#pragma once

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/attention_plan.hpp"

namespace opsmith::inference {

// A lane's share of a running softmax. The largest score is common to the warp.
struct Softmax {
  float largest = kLowestScore;
  float total = 0;
  float sums[kLaneElements] = {};

  // The `lanes` lanes of a key each bring a part of its score.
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

  // Adds up the warp's keys into a record for a head of `size`.
  __device__ __forceinline__ void record(float* to, int size, int lanes, int lane) {
#pragma unroll
    for (int offset = kFewestLanes; offset < kWarpSize; offset *= 2) {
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

// One element of a head, over several shares.
struct Merged {
  float largest = kLowestScore;
  float total = 0;
  float sum = 0;

  template <class Float>
  __device__ __forceinline__ Merged(const Float* records, int count, int size, int element) {
#pragma unroll 8
    for (int index = 0; index < count; ++index) largest = fmaxf(largest, records[index * record_floats(size) + size]);
#pragma unroll 8
    for (int index = 0; index < count; ++index) {
      const Float* record = records + index * record_floats(size);
      const float weight = __expf(record[size] - largest);
      total += weight * record[size + 1];
      sum += weight * record[element];
    }
  }

  __device__ __forceinline__ float mean() const { return weighted_mean(sum, total); }

  // Calls write(index, value) for this element's places in a record of its own.
  template <class Write>
  __device__ __forceinline__ void record(int size, int element, Write write) const {
    write(element, sum);
    if (element < record_floats(0)) write(size + element, element % 2 == 0 ? largest : total);
  }
};

}  // namespace opsmith::inference
