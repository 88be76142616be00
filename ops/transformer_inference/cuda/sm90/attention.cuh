// Attention in the persistent kernel. With split-KV the splits' records are published, and one block merges each
// head's.
#pragma once

#include "cuda/attention/simt_scan.cuh"
#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/program.cuh"

namespace opsmith::inference::sm90 {

inline int attention_floats(const DecodePlan& plan, int size) {
  return std::max(DecodeRoom::floats(plan, size), plan.splits * record_floats(size));
}

// The epilogue's warps bring the keys and values that the block starts with into the L2 cache.
__device__ __forceinline__ void prefetch_keys(const BlockState& state, int layer, int thread) {
  constexpr int kMaxBytes = 48 * 1024;
  const KeySplit own = state.own_split(state.program.attention(layer), thread);
  const auto bytes = static_cast<int>(own.size * size_of(state.program.plan.cache_type));
  own.cached.prefetch(max(own.begin, own.end - kMaxBytes / bytes), own.end, bytes, thread, kFinishingThreads);
}

__device__ __forceinline__ void merge_splits(const float* records, int splits, int size, float* room, float* out,
                                             int thread) {
  constexpr int kInFlight = 3;
  const int floats = splits * record_floats(size);
  synchronize(kThreads);
  for (int first = thread * 4; first < floats; first += kInFlight * kThreads * 4) {
    int at[kInFlight];
    Quad quads[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) at[index] = min(first + index * kThreads * 4, floats - 4);
    await(records, at, quads);
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) store_quad<true>({room}, at[index], 4, quads[index]);
  }
  synchronize(kThreads);
  if (thread < size) publish(out + thread, Merged(room, splits, size, thread).mean());
}

template <class Element, int TeamSize>
__device__ __forceinline__ void scan_keys(const BlockState& state, const Attention& job, const KeySplit& own,
                                          const DecodeRoom& room) {
  const int lanes = state.program.plan.lanes;
  SimtScan<Element, TeamSize> scan(state.batches[job.batch].mask, own, lanes);
  synchronize(kThreads);
  stage_heads(job, own, lanes, room, [](const float* head, const SlicePlace& place) {
    HeadSlice slice;
    await(head, place.offsets, slice.halves);
    return slice;
  });
  scan.run(room, job.scoring.scale);
}

// A block has at most one split, and its room is that of the products' inputs.
__device__ __forceinline__ void run_attention(const BlockState& state, int layer, float* floats) {
  const Program& program = state.program;
  const DecodePlan& plan = program.plan;
  const Attention job = program.attention(layer);
  const KeySplit own = state.own_split(job, Thread::fresh_index());
  const int size = own.size;
  const DecodeRoom room{floats, size, plan.team_size};
  with_element(plan.cache_type, [&](auto element) {
    if (plan.team_size == 1) return scan_keys<decltype(element), 1>(state, job, own, room);
    scan_keys<decltype(element), kMaxSimtTeam>(state, job, own, room);
  });

  const auto out_of = [&](int head) { return job.out.as<float>() + (own.first_head + head) * size; };
  const auto records_of = [&](int head) {
    return program.at(program.records, layer) + (own.first_head + head) * plan.splits * record_floats(size);
  };
  for_each_merged(own, room, [&](int head, int element, const Merged& merged) {
    if (plan.splits == 1) return publish(out_of(head) + element, merged.mean());
    float* record = records_of(head) + own.split * record_floats(size);
    merged.record(size, element, [&](int index, float value) { publish(record + index, value); });
  });
  append_to_cache(own, plan.cache_type, room);
  for (int head = own.split; plan.splits > 1 && head < own.heads; head += plan.splits)
    merge_splits(records_of(head), plan.splits, size, floats, out_of(head), own.thread);
  synchronize(kThreads);
}

}  // namespace opsmith::inference::sm90
