// Attention in the resident kernel. A task is one token, a team of heads and a split of their keys. With split-KV there
// are no more tasks than blocks: each publishes its records, and one block merges each head's.
#pragma once

#include "cuda/attention/simt_scan.cuh"
#include "cuda/resident/exchange.cuh"
#include "cuda/resident/program.cuh"

namespace opsmith::inference::resident {

inline int attention_bytes(const DecodePlan& plan, int size) {
  return 4 * std::max(DecodeRoom::floats(plan, size), plan.splits * record_floats(size));
}

// By the whole block, before a barrier.
__device__ __forceinline__ void set_up_attention(const Program& program) {
  constexpr int kBatchWords = Step::kMaxBatches * sizeof(Batch) / 4;
  if (threadIdx.x < kBatchWords)
    reinterpret_cast<int*>(control().batches)[threadIdx.x] = reinterpret_cast<const int*>(program.batches)[threadIdx.x];
  const int own_task = kThreads - 1 - static_cast<int>(threadIdx.x);
  const int number = program.task_number(own_task);
  if (own_task < 0 || number >= program.tasks) return;
  const int team = number / program.plan.splits;
  const int teams = program.plan.teams(program.heads);
  const int token = team / teams;
  control().tasks[own_task] = {Team::numbered(team % teams, number % program.plan.splits, program.heads, program.plan),
                               token,
                               {program.batches[0].length(token) - 1, program.batches[1].length(token) - 1}};
}

__device__ __forceinline__ KeySplit split_of(const Program& program, const Attention& job, int own_task,
                                             unsigned thread) {
  const Task& task = control().tasks[own_task];
  const QueryPlace place{task.token, task.token, 0, task.positions[job.batch], false};
  return {job, control().batches[job.batch], task.team, program.plan.splits, place, thread, kThreads};
}

// One warp brings the keys and values that the block's first task starts with into the L2 cache.
__device__ __forceinline__ void prefetch_keys(const Program& program, int layer, int lane) {
  constexpr int kMaxBytes = 32 * 1024;
  if (program.task_number(0) >= program.tasks) return;
  const KeySplit own = split_of(program, program.attention(layer), 0, lane);
  const auto bytes = static_cast<int>(own.size * size_of(program.plan.cache_type));
  own.cached.prefetch(max(own.begin, own.end - kMaxBytes / bytes), own.end, bytes, lane, kWarpSize);
}

__device__ __forceinline__ void merge_splits(const float* records, int splits, int size, float* room, float* out,
                                             int thread, int layer) {
  constexpr int kInFlight = 3;
  const int floats = splits * record_floats(size);
  synchronize(kThreads);
  for (int first = 0; first < floats; first += kInFlight * kThreads * 4) {
    int at[kInFlight];
    Quad quads[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index)
      at[index] = min(first + (index * kThreads + thread) * 4, floats - 4);
    Parity::of(layer).await(records, at, quads);
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (first + (index * kThreads + thread) * 4 < floats)
        store_quad<true>({room}, at[index], 4, without_parity(quads[index]));
    }
  }
  synchronize(kThreads);
  if (thread < size) publish(out + thread, Merged<1>({room, splits, size}, thread).means(), layer);
}

// Before sm_90, more keys beside a team's sums would spill registers. A split then takes more, shorter rounds.
#if __CUDA_ARCH__ >= 900
inline constexpr int kMaxTeamKeys = 4;
#else
inline constexpr int kMaxTeamKeys = 2;
#endif

template <class Element, int TeamSize>
__device__ __forceinline__ void scan_keys(const Program& program, const Attention& job, const KeySplit& own,
                                          const DecodeRoom& room, Parity parity) {
  const int lanes = program.plan.lanes;
  constexpr int kPlanned = simt_keys_held(sizeof(Element), TeamSize);
  constexpr int kHeld = TeamSize > 1 && kPlanned > kMaxTeamKeys ? kMaxTeamKeys : kPlanned;
  SimtScan<Element, TeamSize, kHeld> scan(control().batches[job.batch].mask, own, lanes);
  stage_heads(job, own, lanes, room, [&](const float* head, const SlicePlace& place) {
    HeadSlice slice;
    parity.await(head, place.offsets, slice.halves);
    return slice;
  });
  scan.run(room, job.scoring.scale);
}

// Its room is that of the products' inputs. Ends with a barrier.
__device__ __forceinline__ void run_attention(const Program& program, int own_layer, int own_task) {
  const DecodePlan& plan = program.plan;
  const int layer = program.first_layer + own_layer;
  const Attention job = program.attention(own_layer);
  const KeySplit own = split_of(program, job, own_task, Thread::fresh_index());
  float* floats = shared_at<float>(program.room);
  const int size = own.size;
  const DecodeRoom room{floats, size, plan.team_size};
  with_element(plan.cache_type, [&](auto element) {
    if (plan.team_size == 1) return scan_keys<decltype(element), 1>(program, job, own, room, Parity::of(layer));
    scan_keys<decltype(element), kMaxSimtTeam>(program, job, own, room, Parity::of(layer));
  });

  const int first_head = own.token * static_cast<int>(job.heads.queries) + own.first_head;
  const auto out_of = [&](int head) { return job.out.as<float>() + (first_head + head) * size; };
  const auto records_of = [&](int head) {
    return program.records + (first_head + head) * plan.splits * record_floats(size);
  };
  append_to_cache(own, plan.cache_type, room);
  for_each_merged(own, room, [&](int head, int element, const Merged<1>& merged) {
    if (plan.splits == 1) return publish(out_of(head) + element, merged.means(), layer);
    float* record = records_of(head) + own.split * record_floats(size);
    merged.record(size, element, [&](int index, float value) { publish(record + index, value, layer); });
  });
  for (int head = own.split; plan.splits > 1 && head < own.heads; head += plan.splits)
    merge_splits(records_of(head), plan.splits, size, floats, out_of(head), own.thread, layer);
  synchronize(kThreads);
}

}  // namespace opsmith::inference::resident
