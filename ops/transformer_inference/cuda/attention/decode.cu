// Decode attention: softmax(q Kᵀ) V for single queries over the KV cache. The grid is (token, team, split), and
// split_kv.cuh says what a block does. With several splits, the last block of a team to finish merges their records.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/mma_scan.cuh"
#include "cuda/attention/simt_scan.cuh"

namespace opsmith::inference {
namespace {

template <class Scan>
constexpr int kPaddedHead = 0;
template <class Element, int Size>
constexpr int kPaddedHead<MmaScan<Element, Size>> = Size;

// The bound is on registers: as many threads as fill a multiprocessor's 64K.
template <class Scan>
__global__ void __launch_bounds__(65536 / Scan::kRegisters / kWarpSize * kWarpSize, 1)
    decode_attention(const __grid_constant__ Attention job, const AttentionState state, const DecodePlan plan) {
  constexpr bool kUsesMma = kPaddedHead<Scan> != 0;
  extern __shared__ __align__(1024) char decode_room[];
  let_next_kernel_start();
  const Batch& batch = state.batches[job.batch];
  const KeySplit own(job, batch, Team::numbered(blockIdx.y, blockIdx.z, job.heads, plan), plan.splits,
                     QueryPlace::of(batch, blockIdx.x), threadIdx.x, plan.threads);
  const int size = own.size;
  const DecodeRoom room{reinterpret_cast<float*>(decode_room + (kUsesMma ? own.warps() * kRingBytes : 0)), size,
                        plan.team_size};
  Scan scan = [&] {
    if constexpr (kUsesMma) {
      return Scan(batch.mask, own, decode_room);
    } else {
      return Scan(batch.mask, own, plan.lanes);
    }
  }();
  wait_for_earlier_kernels();

  stage_heads(job, own, plan.lanes, room, [](float* head, const SlicePlace& place) { return place.load(head); });
  append_to_cache(own, plan.cache_type, room);
  scan.run(room, job.scoring.scale);

  const auto of_warps = [&](int head) -> Records {
    if constexpr (!kUsesMma) return {room.record(head, 0, own.warps()), own.warps(), size};
    return {reinterpret_cast<const float*>(decode_room) + head * record_floats(kPaddedHead<Scan>), own.warps(),
            kPaddedHead<Scan>, kRingBytes / sizeof(float)};
  };
  const int team = blockIdx.x * gridDim.y + blockIdx.y;
  const auto of_splits = [&](int head) {
    const int most_heads = min(plan.team_size, static_cast<int>(job.heads.queries) / static_cast<int>(job.heads.keys));
    return state.records + (team * most_heads + head) * plan.splits * record_floats(size);
  };
  const auto for_each_quad = [&](auto body) {
    const int shift = __ffs(plan.lanes);
#pragma unroll 1
    for (int index = threadIdx.x; index < own.heads << shift; index += plan.threads) {
      if (const int element = 4 * (index & (2 * plan.lanes - 1)); element < size) body(index >> shift, element);
    }
  };
  const auto put = [&](int head, int element, const Merged<4>& merged) {
    store_quad<true>(job.out, (own.token * job.heads.queries + own.first_head + head) * size + element, 4,
                     merged.means());
  };
  for_each_quad([&](int head, int element) {
    const Merged<4> merged(of_warps(head), element);
    if (plan.splits == 1) return put(head, element, merged);
    const Floats record{of_splits(head) + own.split * record_floats(size)};
    merged.record(size, element, [&](int index, const Quad& values) { store_quad<true>(record, index, 4, values); });
  });
  if (plan.splits == 1) return;

  __threadfence();
  __syncthreads();
  // The count wraps to zero with the last arrival.
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(state.arrivals + team, gridDim.z - 1) == gridDim.z - 1)) return;
  __threadfence();
  for_each_quad([&](int head, int element) {
    put(head, element, {{of_splits(head), plan.splits, size}, element, std::true_type{}});
  });
}

}  // namespace

void launch_decode_attention(const Launcher& launcher, const Attention& job, int64_t tokens, const DecodePlan& plan,
                             const AttentionState& state) {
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
  Grid grid{blocks, static_cast<unsigned>(plan.threads)};
  grid.shared_bytes = plan.uses_mma ? mma_decode_bytes(plan, job.heads)
                                    : DecodeRoom::floats(plan, static_cast<int>(job.heads.size)) * sizeof(float);
  // SimtScan's loads pass through the L1 cache.
  if (plan.uses_mma) grid.shared_percent = kAllShared;
  launcher.overlapped(kernel, grid, job, state, plan);
}

}  // namespace opsmith::inference
