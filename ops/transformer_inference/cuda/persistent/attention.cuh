// Attention in the persistent kernel. The shares of a split one are published, and one block joins each head's.
#pragma once

#include "cuda/persistent/exchange.cuh"
#include "cuda/persistent/program.cuh"

namespace opsmith::inference::persistent {

inline int attention_floats(const AttentionPlan& plan, int size) {
  return std::max(warp_record_floats(plan.together, size) + staged_floats(plan.together, size),
                  plan.splits * record_floats(size));
}

__device__ __forceinline__ void join_shares(const float* records, int splits, int size, float* room, float* out,
                                            int thread) {
  constexpr int kTogether = 3;
  const int floats = splits * record_floats(size);
  synchronize_attention_threads();
  for (int first = thread * 4; first < floats; first += kTogether * kThreads * 4) {
    int at[kTogether];
    Quad quads[kTogether];
#pragma unroll
    for (int index = 0; index < kTogether; ++index) at[index] = min(first + index * kThreads * 4, floats - 4);
    await(records, at, quads);
#pragma unroll
    for (int index = 0; index < kTogether; ++index) store_quad<true>({room}, at[index], 4, quads[index]);
  }
  synchronize_attention_threads();
  if (thread < size) publish(out + thread, Merged(room, splits, size, thread).mean());
}

template <class Element, int Together>
__device__ __forceinline__ void scan_keys(const Program& program, const Attention& job, const KeyShare& share,
                                          float* room) {
  KeyScan<Element, Together> scan(job, program.history, share, program.plan.lanes_per_key);
  float* staged = room + warp_record_floats(Together, static_cast<int>(job.heads.size));
  synchronize_attention_threads();
  const NewHeads fresh = stage_heads(job, share, staged, [](const float* from) { return await(from); });
  scan.run(fresh, job.scoring.scale, room);
}

// A block has at most one share, and its room is that of the products' inputs.
__device__ __forceinline__ void run_attention(const Program& program, const Team& team, int layer, float* room) {
  const AttentionPlan& plan = program.plan;
  const int size = static_cast<int>(program.heads.size);
  const Attention job = program.attention(layer);
  const int split = team.split;
  const KeyShare share(job, program.history, team, plan.splits, 0, Thread::fresh_index());
  with_element(plan.cache_type, [&](auto element) {
    if (plan.together == 1) return scan_keys<decltype(element), 1>(program, job, share, room);
    scan_keys<decltype(element), kMaxTogether>(program, job, share, room);
  });

  const auto out_of = [&](int head) { return job.out + (share.first_head + head) * size; };
  const auto records_of = [&](int head) {
    return program.at(program.records, layer) + (share.first_head + head) * plan.splits * record_floats(size);
  };
  for_each_merged(share, size, room, [&](int head, int element, const Merged& merged) {
    if (plan.splits == 1) return publish(out_of(head) + element, merged.mean());
    float* record = records_of(head) + split * record_floats(size);
    merged.record(size, element, [&](int index, float value) { publish(record + index, value); });
  });
  for (int head = split; plan.splits > 1 && head < share.heads; head += plan.splits)
    join_shares(records_of(head), plan.splits, size, room, out_of(head), share.thread);
  synchronize_attention_threads();
}

}  // namespace opsmith::inference::persistent
