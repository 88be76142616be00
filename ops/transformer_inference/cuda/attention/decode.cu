// Decode attention: softmax(q Kᵀ) V for single queries over the KV cache. The grid is (token, team, split), and
// split_kv.cuh says what a block does. With several splits, the last block of a team to finish merges their records.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/mma_scan.cuh"
#include "cuda/attention/simt_scan.cuh"

namespace opsmith::inference {
namespace {

// The bound is on registers: as many threads as fill a multiprocessor's 64K.
template <class Scan>
__global__ void __launch_bounds__(65536 / Scan::kRegisters / kWarpSize * kWarpSize, 1)
    decode_attention(const __grid_constant__ Attention job, const AttentionState state, const DecodePlan plan,
                     const WeightPrefetch prefetch) {
  extern __shared__ __align__(16) float decode_room[];
  let_next_kernel_start();
  const Batch& batch = state.batches[job.batch];
  const KeySplit own(job, batch, Team::numbered(blockIdx.y, blockIdx.z, job.heads, plan), plan.splits,
                     QueryPlace::of(batch, blockIdx.x), threadIdx.x, plan.threads);
  const int size = own.size;
  const DecodeRoom room{decode_room, size, plan.team_size};
  Scan scan(batch.mask, own, plan.lanes);
  wait_for_earlier_kernels();

  stage_heads(job, own, plan.lanes, room, [](float* head, const SlicePlace& place) { return place.load(head); });
  // Any sooner, the queries would queue behind the weights.
  prefetch.fetch(reread(batch).max_length);
  append_to_cache(own, plan.cache_type, room);
  scan.run(room, job.scoring.scale);

  const int64_t first_out = (own.token * job.heads.queries + own.first_head) * size;
  const int team = blockIdx.x * gridDim.y + blockIdx.y;
  const auto records_of = [&](int head) {
    const int most_heads = min(plan.team_size, static_cast<int>(job.heads.queries) / static_cast<int>(job.heads.keys));
    return state.records + (team * most_heads + head) * plan.splits * record_floats(size);
  };
  for_each_merged(own, room, [&](int head, int element, const Merged& merged) {
    if (plan.splits == 1) return job.out.set(first_out + head * size + element, merged.mean());
    float* record = records_of(head) + own.split * record_floats(size);
    merged.record(size, element, [&](int index, float value) { record[index] = value; });
  });
  if (plan.splits == 1) return;

  __threadfence();
  __syncthreads();
  // The count wraps to zero with the last arrival.
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(state.arrivals + team, gridDim.z - 1) == gridDim.z - 1)) return;
  __threadfence();
  for (int index = threadIdx.x; index < own.heads * size; index += plan.threads) {
    const volatile float* records = records_of(index / size);
    job.out.set(first_out + index, Merged(records, plan.splits, size, index % size).mean());
  }
}

}  // namespace

void launch_decode_attention(const Launcher& launcher, const Attention& job, int64_t tokens, const DecodePlan& plan,
                             const AttentionState& state, const WeightPrefetch& prefetch) {
  const auto kernel = with_element(plan.cache_type, [&](auto element) {
    using Element = decltype(element);
    if constexpr (sizeof(Element) == 2) {
      if (plan.uses_mma && padded_head(job.heads.size) == 64) return decode_attention<MmaScan<Element, 64>>;
      if (plan.uses_mma) return decode_attention<MmaScan<Element, kMaxMmaHead>>;
    }
    return plan.team_size == 1 ? decode_attention<SimtScan<Element, 1>>
                               : decode_attention<SimtScan<Element, kMaxSimtTeam>>;
  });
  const dim3 blocks(static_cast<unsigned>(tokens), plan.teams(job.heads), plan.splits);
  const auto bytes = static_cast<unsigned>(DecodeRoom::floats(plan, static_cast<int>(job.heads.size)) * sizeof(float));
  launcher.overlapped(kernel, {blocks, static_cast<unsigned>(plan.threads), bytes}, job, state, plan, prefetch);
}

}  // namespace opsmith::inference
