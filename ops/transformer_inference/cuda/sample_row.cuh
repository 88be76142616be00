// One block's view of a summarized row: the `Row` of sample_token. Every thread calls each function and gets its
// result. Sums go in a fixed order, so results repeat bit for bit.
#pragma once

#include "cuda/sample_chunks.cuh"

namespace opsmith::inference {

// Radix select, a byte a pass: the kth largest of the keys that each_key(floor, count) shows to count(key), or 0 if
// there are fewer. It may leave out the keys below `floor`. count(key, times) shows a key so many times.
template <class EachKey>
__device__ uint32_t kth_largest(int k, EachKey each_key) {
  constexpr int kPasses = 4;
  constexpr int kBins = 256;
  constexpr int kLaneBins = kBins / kWarpSize;
  __shared__ int histograms[kPasses * kBins];  // the largest byte first
  __syncthreads();
  for (int bin = threadIdx.x; bin < kPasses * kBins; bin += blockDim.x) histograms[bin] = 0;
  __syncthreads();
  const int lane = threadIdx.x % kWarpSize;
  uint32_t prefix = 0;
  uint32_t settled = 0;  // the mask of the bits in `prefix`
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int shift = 24 - 8 * pass;
    int* histogram = histograms + pass * kBins;
    each_key(prefix, [&](uint32_t key, int times = 1) {
      if ((key & settled) == prefix) atomicAdd(&histogram[~key >> shift & 0xff], times);
    });
    __syncthreads();
    // Every warp finds the bin in which the running count reaches k.
    int counts[kLaneBins];
    int own = 0;
#pragma unroll
    for (int bin = 0; bin < kLaneBins; ++bin) own += counts[bin] = histogram[lane * kLaneBins + bin];
    int through_own = own;
#pragma unroll
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through_own, offset);
      if (lane >= offset) through_own += earlier;
    }
    const unsigned reached = __ballot_sync(kAllLanes, through_own >= k);
    if (reached == 0) return 0;
    int found = lane * kLaneBins;
    int running = through_own - own;
    int left = k - running;
#pragma unroll
    for (const int count : counts) {
      running += count;
      if (running >= k) continue;
      ++found;
      left = k - running;
    }
    k = __shfl_sync(kAllLanes, left, __ffs(reached) - 1);
    prefix |= static_cast<uint32_t>(kBins - 1 - __shfl_sync(kAllLanes, found, __ffs(reached) - 1)) << shift;
    settled |= 0xffU << shift;
  }
  return prefix;
}

class SummarizedRow {
 public:
  __device__ SummarizedRow(const Sampling& job, int64_t row, const RowPlan& plan, const ChunkSummary* summaries)
      : job_(job), row_(row), plan_(plan), summaries_(summaries), chunks_(chunks_of(job.vocabulary)) {
    for_each_summary([&](const ChunkSummary& summary) { best_.see(summary.best, summary.best_token); });
    best_ = best_.of_block();
  }

  // As torch.argmax. The other functions need it to be finite.
  __device__ Best best() const { return best_; }

  __device__ float score_of(int32_t token) const {
    const uint32_t marks = plan_.marked ? summaries_[token / kChunkTokens].marks[token % kWarpSize] : 0;
    const float logit = job_.logits.get(row_ * job_.vocabulary + token);
    return score_with(plan_.rules, logit, marks, token % kChunkTokens / kWarpSize);
  }

  // If k chunks each hold a score from some floor up, the k best all lie there, and few others do.
  __device__ float floor_of_best(int k, float lowest) const {
    if (k > chunks_) return lowest;
    const uint32_t key = kth_largest(k, [&](uint32_t /*floor*/, auto count) {
      for_each_summary([&](const ChunkSummary& summary) { count(to_ordered(summary.best)); });
    });
    return fmaxf(lowest, from_ordered(key));
  }

  __device__ float kth_score(int k, float lowest) const {
    lowest = floor_of_best(k, lowest);
    const uint32_t key = kth_largest(k, [&](uint32_t floor, auto count) {
      for_each_score(fmaxf(lowest, from_ordered(floor)),
                     [&](float score, int32_t /*token*/) { count(to_ordered(score)); });
    });
    return fmaxf(lowest, from_ordered(key));
  }

  __device__ Mass mass_from(float lowest) const {
    float mass = 0;
    if (lowest > -FLT_MAX) {
      for_each_score(lowest, [&](float score, int32_t /*token*/) { mass += weight_of(score); });
    } else {
      for_each_summary([&](const ChunkSummary& summary) {
        if (summary.best > -INFINITY) mass += summary.mass * weight_of(summary.best);
      });
    }
    return reduce_block(mass, Sum{});
  }

  __device__ Tally tally(float pivot) const {
    Tally own;
    for_each_score(pivot, [&](float score, int32_t /*token*/) {
      own.mass_above += score > pivot ? weight_of(score) : 0.0F;
      own.above += score > pivot ? 1 : 0;
      own.ties += score > pivot ? 0 : 1;
    });
    const auto counts = reduce_block(static_cast<unsigned long long>(own.above) << 32 | own.ties, Sum{});
    return {reduce_block(own.mass_above, Sum{}), static_cast<int32_t>(counts >> 32), static_cast<int32_t>(counts)};
  }

  // A chunk whose winner is kept still has that winner. Any other is drawn anew, unless even its old draw would lose.
  __device__ int32_t draw(float lowest) const {
    const auto is_kept = [&](float score, int32_t token) {
      return score > lowest || (score == lowest && token >= first_tie_);
    };
    const auto draw_of = [&](const ChunkSummary& summary) { return summary.draw * weight_of(summary.best); };
    Best drawn;
    for_each_summary([&](const ChunkSummary& summary) {
      if (summary.best >= lowest && is_kept(summary.winner_score, summary.winner))
        drawn.see(draw_of(summary), summary.winner);
    });
    drawn = drawn.of_block();
    if (lowest == -FLT_MAX && first_tie_ == 0) return drawn.token();

    const Noise noise = Noise::of(job_, row_);
    const float to_beat = drawn.value();  // NaN if there is none yet
    const auto may_win = [&](const ChunkSummary& summary) {
      return !is_kept(summary.winner_score, summary.winner) && !(draw_of(summary) < to_beat);
    };
    for_each_score(lowest, may_win, [&](float score, int32_t token) {
      if (is_kept(score, token)) drawn.see(quick::divide(weight_of(score), noise.at(token)), token);
    });
    return drawn.of_block().token();
  }

  // A stable ascending sort puts a tie's higher tokens last.
  __device__ void keep_ties(float tie, int32_t /*ties*/, int32_t kept, float /*filtered*/) {
    first_tie_ = static_cast<int32_t>(kth_largest(kept, [&](uint32_t /*floor*/, auto count) {
      for_each_score(tie, [&](float score, int32_t token) {
        if (score == tie) count(token);
      });
    }));
  }

  // The next token after `last` in descending order, among the scores from `lowest` up.
  __device__ Best next_after(Best last, float lowest) const {
    Best next;
    for_each_score(lowest, [&](float score, int32_t token) {
      if (Best::of(score, token).packed < last.packed) next.see(score, token);
    });
    return next.of_block();
  }

 private:
  __device__ __forceinline__ float weight_of(float score) const { return quick::exp(score - best_.value()); }

  template <class Visit>
  __device__ __forceinline__ void for_each_summary(Visit visit) const {
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) visit(summaries_[chunk]);
  }

  // Calls visit(score, token) on the scores from `lowest` up, in the chunks for which wanted(summary) holds. The
  // chunks are dealt to the warps in turn, and a warp tests 32 of its own at once.
  template <class Wanted, class Visit>
  __device__ __forceinline__ void for_each_score(float lowest, Wanted wanted, Visit visit) const {
    const int lane = threadIdx.x % kWarpSize;
    const int warps = blockDim.x / kWarpSize;
    for (int first = threadIdx.x / kWarpSize; first < chunks_; first += warps * kWarpSize) {
      const int tested = first + lane * warps;
      const bool matters = tested < chunks_ && summaries_[tested].best >= lowest && wanted(summaries_[tested]);
      for (unsigned pending = __ballot_sync(kAllLanes, matters); pending != 0; pending &= pending - 1) {
        const int chunk = first + (__ffs(pending) - 1) * warps;
        const uint32_t marks = plan_.marked ? summaries_[chunk].marks[lane] : 0;
        LaneTokens own(job_, row_, chunk);
        own.score(plan_.rules, marks);
#pragma unroll
        for (int index = 0; index < kLaneTokens; ++index) {
          if (own.values[index] >= lowest && own.token(index) < static_cast<int>(job_.vocabulary))
            visit(own.values[index], own.token(index));
        }
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_score(float lowest, Visit visit) const {
    for_each_score(lowest, [](const ChunkSummary& /*summary*/) { return true; }, visit);
  }

  const Sampling& job_;
  int64_t row_;
  RowPlan plan_;
  const ChunkSummary* summaries_;
  int chunks_;
  Best best_;
  int32_t first_tie_ = 0;  // the tokens before it are dropped if they have the lowest score that is kept
};

}  // namespace opsmith::inference
