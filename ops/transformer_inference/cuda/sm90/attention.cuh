// Attention in the persistent kernel. With split-KV the splits' records are published, and one block merges each
// head's.
#pragma once

#include "cuda/attention/simt_scan.cuh"
#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/ring.cuh"

namespace opsmith::inference::sm90 {

inline int attention_floats(const DecodePlan& plan, int size) {
  return std::max(DecodeRoom::floats(plan, size), plan.splits * record_floats(size));
}

// A block's part in every layer's attention, at the start of its shared memory. It is worked out while the first
// weights are on their way, since between the products each instruction is on the step's critical path.
struct AttentionParts {
  struct Part {
    Attention job;
    KeySplit split;
    float* records;
  };

  Part layers[Program::kMaxLayers];
  Mask masks[Step::kMaxBatches];
  DecodePlan plan;
  int room;        // in floats from here
  uint64_t ready;  // an mbarrier for the producer

  // By one thread, before a barrier.
  __device__ __forceinline__ void initialize() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&ready)) : "memory");
  }

  // By the consumers. Ends with a barrier for them.
  __device__ __forceinline__ void fill(const Program& program, const Thread& thread, const float* room_start) {
    // Constant memory is quick only where a warp's lanes read few places.
    const int layer = thread.warp + thread.lane * kWarps;
    if (layer < program.layer_count) {
      const Attention job = program.attention(layer);
      const Batch& batch = program.batches[job.batch];
      const QueryPlace place{0, 0, 0, batch.length(0) - 1, false};
      layers[layer] = {job, KeySplit(job, batch, program.own_team(), program.plan.splits, place, 0, kThreads),
                       program.at(program.records, layer)};
    } else if (thread.lane == kWarpSize - 1 && thread.warp < Step::kMaxBatches) {
      masks[thread.warp] = program.batches[thread.warp].mask;
    }
    if (threadIdx.x == 0) {
      plan = program.plan;
      room = static_cast<int>(room_start - reinterpret_cast<const float*>(this));
    }
    synchronize(kThreads);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&ready)) : "memory");
  }

  // What is the same for every step of one token is restated, so that it folds into the code.
  __device__ __forceinline__ KeySplit split_for(int layer, unsigned thread) const {
    KeySplit own = layers[layer].split;
    static_cast<QueryPlace&>(own) = {0, 0, 0, own.position, false};
    own.thread = thread;
    own.threads = kThreads;
    return own;
  }
};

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
__device__ __forceinline__ void scan_keys(const AttentionParts& parts, const Attention& job, const KeySplit& own,
                                          const DecodeRoom& room) {
  const int lanes = parts.plan.lanes;
  SimtScan<Element, TeamSize> scan(parts.masks[job.batch], own, lanes);
  synchronize(kThreads);
  stage_heads(job, own, lanes, room, [](const float* head, const SlicePlace& place) {
    HeadSlice slice;
    await(head, place.offsets, slice.halves);
    return slice;
  });
  scan.run(room, job.scoring.scale);
}

// A block has at most one split, and its room is that of the products' inputs.
__device__ __forceinline__ void run_attention(AttentionParts& parts, int layer) {
  const DecodePlan& plan = parts.plan;
  const Attention job = parts.layers[layer].job;
  const KeySplit own = parts.split_for(layer, Thread::fresh_index());
  float* floats = reinterpret_cast<float*>(&parts) + parts.room;
  const int size = own.size;
  const DecodeRoom room{floats, size, plan.team_size};
  with_element(plan.cache_type, [&](auto element) {
    if (plan.team_size == 1) return scan_keys<decltype(element), 1>(parts, job, own, room);
    scan_keys<decltype(element), kMaxSimtTeam>(parts, job, own, room);
  });

  const auto out_of = [&](int head) { return job.out.as<float>() + (own.first_head + head) * size; };
  const auto records_of = [&](int head) {
    return parts.layers[layer].records + (own.first_head + head) * plan.splits * record_floats(size);
  };
  append_to_cache(own, plan.cache_type, room);
  for_each_merged(own, room, [&](int head, int element, const Merged& merged) {
    if (plan.splits == 1) return publish(out_of(head) + element, merged.mean());
    float* record = records_of(head) + own.split * record_floats(size);
    merged.record(size, element, [&](int index, float value) { publish(record + index, value); });
  });
  for (int head = own.split; plan.splits > 1 && head < own.heads; head += plan.splits)
    merge_splits(records_of(head), plan.splits, size, floats, out_of(head), own.thread);
  synchronize(kThreads);
}

}  // namespace opsmith::inference::sm90
