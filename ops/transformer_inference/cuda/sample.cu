// Sampling with no sort, in two kernels:
//
//   summarize  all SMs read the logits once, and store each chunk's best score, weight and best draw in the scratch
//   finish     a block a row picks the token. Without min-p, top-k and top-p it reads only the summaries
//
// Logprobs take the same two again, on the raw logits. A vocabulary of up to 8,192 tokens needs only `finish`, which
// then makes the summaries itself, in shared memory.
#include <algorithm>

#include "common/launch.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sample_row.cuh"

namespace opsmith::inference {
namespace {

constexpr int kSummaryWarps = 8;
constexpr int kFinishWarps = 32;

OPSMITH_INLINE bool is_small(int64_t vocabulary) { return chunks_of(vocabulary) <= kFinishWarps; }

__device__ __forceinline__ ChunkSummary* summaries_of(const Sampling& job, int64_t row) {
  return reinterpret_cast<ChunkSummary*>(job.scratch) + row * chunks_of(job.vocabulary);
}

template <Pass Kind>
__global__ void __launch_bounds__(kSummaryWarps* kWarpSize) summarize(const __grid_constant__ Sampling job) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const unsigned row_blocks = ceil_div(chunks_of(job.vocabulary), kSummaryWarps);
  const int64_t row = blockIdx.x / row_blocks;
  summarize_chunks<Kind, kSummaryWarps * kWarpSize>(job, row, blockIdx.x % row_blocks * kSummaryWarps,
                                                    summaries_of(job, row));
}

__device__ __forceinline__ void pick_token(const Sampling& job, int64_t row, const Rules& rules,
                                           SummarizedRow& scores) {
  const Best best = scores.best();
  const bool valid = is_distribution(best.value());
  int32_t token = valid && !rules.greedy ? scores.sample_few() : best.token();
  if (token < 0) token = sample_token(scores, rules, best.value());
  if (threadIdx.x == 0) job.record(row, token, !valid, !rules.greedy);
}

__device__ __forceinline__ void report_logprobs(const Sampling& job, int64_t row, const SummarizedRow& logits) {
  const float best = logits.best().value();
  if (!is_distribution(best)) {
    if (threadIdx.x == 0) job.record_no_logprobs(row);
    return;
  }
  const float log_total = logf(logits.mass_from(-FLT_MAX));
  const auto report = [&](int column, Best entry) {
    if (threadIdx.x == 0) job.record_logprob(row, column, entry.token(), entry.value() - best - log_total);
  };
  const int32_t pick = job.requests.picks[row];
  const float picked = logits.score_of(pick);
  report(0, Best::of(picked, pick));
  const Tally tally = logits.tally(picked);
  if (threadIdx.x == 0) job.requests.picks[2 * job.rows + row] = tally.above + tally.ties;

  const int count = static_cast<int>(job.requests.top_count);
  const float lowest = count > 1 ? logits.floor_of_best(count, -INFINITY) : best;
  Best entry = logits.best();
  for (int column = 1; column <= count; ++column) {
    if (column > 1) entry = logits.next_after(entry, lowest);
    report(column, entry);
  }
}

template <Pass Kind>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize) finish(const __grid_constant__ Sampling job) {
  __shared__ ChunkSummary own_summaries[kFinishWarps];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const bool alone = is_small(job.vocabulary);
  const RowPlan plan = alone ? summarize_chunks<Kind, kFinishWarps * kWarpSize>(job, row, 0, own_summaries)
                             : RowPlan::of(job, row, Kind);
  __syncthreads();
  SummarizedRow scores(job, row, plan, alone ? own_summaries : summaries_of(job, row));
  if constexpr (Kind == Pass::kSampling) {
    pick_token(job, row, plan.rules, scores);
  } else {
    report_logprobs(job, row, scores);
  }
}

// The kernels read nothing before they wait, so each may overlap whatever comes before it.
template <Pass Kind>
void launch_pass(const Launcher& launcher, const Sampling& job) {
  const int chunks = chunks_of(job.vocabulary);
  if (!is_small(job.vocabulary)) {
    const auto blocks = static_cast<unsigned>(job.rows * ceil_div(chunks, kSummaryWarps));
    launcher.overlapped(summarize<Kind>, {blocks, kSummaryWarps * kWarpSize}, job);
  }
  const auto threads = static_cast<unsigned>(std::min(chunks, kFinishWarps) * kWarpSize);
  launcher.overlapped(finish<Kind>, {static_cast<unsigned>(job.rows), threads}, job);
}

}  // namespace

int64_t sampling_scratch_floats(int64_t rows, int64_t vocabulary) {
  constexpr int64_t kSummaryFloats = sizeof(ChunkSummary) / sizeof(float);
  return is_small(vocabulary) ? 0 : rows * chunks_of(vocabulary) * kSummaryFloats;
}

void launch_sampling(const Launcher& launcher, const Sampling& job) {
  if (job.rows == 0) return;
  launch_pass<Pass::kSampling>(launcher, job);
  if (job.requests.top_tokens != nullptr) launch_pass<Pass::kLogprobs>(launcher, job);
}

}  // namespace opsmith::inference
