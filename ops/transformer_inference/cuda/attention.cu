// Attention of a few new tokens over the cache. A block takes a team of heads of one token, or over a long context a
// share of their keys; the last block of a team to finish then joins the shares.
#include "cuda/kernels.cuh"
#include "cuda/key_scan.cuh"

namespace opsmith::inference {
namespace {

constexpr int kThreads = kAttentionThreads;

// Norms and turns the queries and keys where they lie, a warp a head.
__global__ void __launch_bounds__(kThreads) alter_heads(const __grid_constant__ Attention job) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int size = static_cast<int>(job.heads.size);
  const int head = blockIdx.x * kAttentionWarps + threadIdx.x / kWarpSize;
  if (head >= job.heads.queries + job.heads.keys) return;
  alter_head(job.query_of(0, blockIdx.y, head), size,
             head < job.heads.queries ? job.scoring.query_norm : job.scoring.key_norm,
             job.turns == nullptr ? nullptr : job.turns + int64_t{blockIdx.y} * size, threadIdx.x % kWarpSize);
}

template <class Element, int Together>
__global__ void __launch_bounds__(kThreads, 2) attend(const __grid_constant__ Attention job, const AttentionState state,
                                                      const AttentionPlan plan, const Upcoming upcoming) {
  __shared__ __align__(16) float of_warps[warp_record_floats(Together, kWidestHead)];
  __shared__ __align__(16) float staged[staged_floats(Together, kWidestHead)];
  let_next_kernel_start();

  const History history = *state.history;
  const KeyShare share(job, history, Team::numbered(blockIdx.y, blockIdx.x, job.heads, plan), plan.splits, blockIdx.z,
                       threadIdx.x);
  const int size = static_cast<int>(job.heads.size);
  KeyScan<Element, Together> scan(job, history, share, plan.lanes_per_key);
  wait_for_earlier_kernels();

  const float* keys = job.key_of(share.sequence, 0, share.key_head);
  const NewHeads fresh =
      job.queries == 1 ? stage_heads(job, share, staged, [](const float* from) { return load_quad<true>(from, 4); })
                       : NewHeads{job.query_of(share.sequence, share.query, share.first_head), keys,
                                  keys + job.heads.key_width(), static_cast<int>(job.heads.qkv_width())};
  // Any sooner, the queries would queue behind the weights.
  upcoming.fetch(history.past);
  scan.run(fresh, job.scoring.scale, of_warps);

  const int64_t first = blockIdx.z * job.heads.queries + share.first_head;
  const auto records_of = [&](int head) { return state.partials + (first + head) * plan.splits * record_floats(size); };
  for_each_merged(share, size, of_warps, [&](int head, int element, const Merged& merged) {
    if (plan.splits == 1) {
      job.out[(first + head) * size + element] = merged.mean();
    } else {
      float* record = records_of(head) + blockIdx.x * record_floats(size);
      merged.record(size, element, [&](int index, float value) { record[index] = value; });
    }
  });
  if (plan.splits == 1) return;

  __threadfence();
  __syncthreads();
  // The count wraps to zero with the last arrival.
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(state.arrivals + first, gridDim.x - 1) == gridDim.x - 1)) return;
  __threadfence();
  for (int index = threadIdx.x; index < share.heads * size; index += kThreads) {
    const volatile float* records = records_of(index / size);
    job.out[first * size + index] = Merged(records, plan.splits, size, index % size).mean();
  }
}

// For any head size and alignment. Takes the keys kThreads at a time, and keeps its sums in the output.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    attend_any(const __grid_constant__ Attention job, const AttentionState state, const AttentionPlan plan,
               const Upcoming /*upcoming*/) {
  __shared__ float weights[kThreads];
  wait_for_earlier_kernels();
  const History history = *state.history;
  const KeyShare share(job, history, Team::numbered(blockIdx.y, 0, job.heads, plan), 1, blockIdx.z, threadIdx.x);
  const int64_t size = job.heads.size;
  const int64_t mask_row = history.mask.row(share.sequence, share.first_head, share.query);
  const float* query = job.query_of(share.sequence, share.query, share.first_head);
  float* out = job.out + blockIdx.z * job.heads.width() + share.first_head * size;
  const auto cached = [&](int half, int64_t key) {
    return share.cached(job, history, half).template as<Element>() + key * size;
  };
  const auto read = [&](int half, int64_t key, int64_t element) {
    if (key < history.past) return cached(half, key)[element];
    return round_to<Element>(
        job.key_of(share.sequence, key - history.past, share.key_head)[half * job.heads.key_width() + element]);
  };

  for (int64_t element = threadIdx.x; element < size; element += kThreads) {
    const int64_t own = history.past + share.query;
    for (int half = 0; half < 2; ++half) cached(half, own)[element] = read(half, own, element);
    out[element] = 0;
  }
  float largest = kLowestScore;
  float total = 0;
  for (int64_t first = share.begin; first < share.end; first += kThreads) {
    const int64_t key = first + threadIdx.x;
    float score = -INFINITY;
    if (key < share.end) {
      float sum = 0;
      for (int64_t element = 0; element < size; ++element) sum += query[element] * widen(read(0, key, element));
      score = sum * job.scoring.scale + history.mask.bias(mask_row, key);
    }
    const float raised = fmaxf(largest, reduce_block(score, Max{}, kLowestScore));
    const float keep = __expf(largest - raised);
    largest = raised;
    weights[threadIdx.x] = __expf(score - largest);
    total = total * keep + reduce_block(weights[threadIdx.x], Sum{});
    for (int64_t element = threadIdx.x; element < size; element += kThreads) {
      float sum = out[element] * keep;
      for (int index = 0; index < kThreads && first + index < share.end; ++index)
        sum += weights[index] * widen(read(1, first + index, element));
      out[element] = sum;
    }
  }
  for (int64_t element = threadIdx.x; element < size; element += kThreads)
    out[element] = weighted_mean(out[element], total);
}

}  // namespace

void launch_attention(const Launcher& launcher, const Attention& job, const AttentionPlan& plan,
                      const AttentionState& state, const Upcoming& upcoming) {
  const auto tokens = static_cast<unsigned>(job.sequences * job.queries);
  if (job.alters_heads() && (job.queries > 1 || plan.lanes_per_key == 0)) {
    const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(job.heads.queries + job.heads.keys, kAttentionWarps));
    launcher.overlapped(alter_heads, {dim3(blocks, tokens), kThreads}, job);
  }
  with_element(plan.cache_type, [&](auto element) {
    using Element = decltype(element);
    const auto kernel = plan.lanes_per_key == 0 ? attend_any<Element>
                        : plan.together == 1    ? attend<Element, 1>
                        : plan.together == 2    ? attend<Element, 2>
                                                : attend<Element, kMaxTogether>;
    launcher.overlapped(kernel, {dim3(plan.splits, plan.teams(job.heads), tokens), kThreads}, job, state, plan,
                        upcoming);
  });
}

}  // namespace opsmith::inference
