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

// By bisection, a score from `lowest` to `best` that at least k of the threads' `own` reach, and not many more; or
// `lowest`. If each is the best of other tokens, the k best tokens all reach it.
__device__ __forceinline__ float floor_among_threads(int k, float own, float lowest, float best) {
  const uint32_t key = to_ordered(own);
  uint32_t low = to_ordered(lowest);
  for (uint32_t high = to_ordered(best); low < high;) {
    const uint32_t middle = high - (high - low) / 2;
    const int count = __syncthreads_count(key >= middle);
    (count < k ? high : low) = count < k ? middle - 1 : middle;
    if (count >= k && count <= k + k / 8) break;
  }
  return from_ordered(low);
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

  // A score that the k best reach, and few others. The chunks' best scores give it, if there are enough of them.
  __device__ float floor_of_best(int k, float lowest) const {
    float own = -INFINITY;
    if (2 * k <= chunks_) {
      for_each_summary([&](const ChunkSummary& summary) { own = fmaxf(own, summary.best); });
    } else if (k <= static_cast<int>(blockDim.x)) {
      for_each_score(lowest, [&](float score, int32_t /*token*/) { own = fmaxf(own, score); });
    } else {
      return lowest;
    }
    return floor_among_threads(k, own, lowest, best_.value());
  }

  // sample_token's pick under a small top-k, with a thread for each token that may be kept. -1 if there are too many.
  __device__ int32_t sample_few() const {
    constexpr int kMost = 256;
    __shared__ unsigned long long found[kMost];  // in any order; a stable ascending sort would order them as numbers
    __shared__ float2 sorted[kMost];             // each score and its weight, the best first
    __shared__ int count;
    const Rules& rules = plan_.rules;
    const int most = min(kMost, static_cast<int>(blockDim.x));
    if (rules.top_k == 0 || rules.top_k > most) return -1;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    const float filtered = fmaxf(best_.value() + rules.log_min_p, -FLT_MAX);
    for_each_score(floor_of_best(rules.top_k, filtered), [&](float score, int32_t token) {
      const int place = atomicAdd(&count, 1);
      if (place < most) found[place] = static_cast<unsigned long long>(to_ordered(score)) << 32 | token;
    });
    __syncthreads();
    if (count > most) return -1;

    const bool has_one = static_cast<int>(threadIdx.x) < count;
    const unsigned long long own = found[has_one ? threadIdx.x : 0];
    const float score = from_ordered(static_cast<uint32_t>(own >> 32));
    const auto token = static_cast<int32_t>(own);
    const float noise = Noise::of(job_, row_).at(token);
    int rank = 0;
    if (has_one) {
#pragma unroll 8
      for (int other = 0; other < count; ++other) rank += found[other] > own ? 1 : 0;
      sorted[rank] = {score, weight_of(score)};
    }
    __syncthreads();
    Best drawn;
    if (has_one) {
      const float kth = sorted[min(rules.top_k, count) - 1].x;
      float total = 0;
      float above = 0;
#pragma unroll 8
      for (int place = 0; place < count; ++place) {
        above = place == rank ? total : above;
        total += sorted[place].x >= kth ? sorted[place].y : 0.0F;
      }
      const bool is_in_nucleus =
          rank == 0 || !(rules.tail_mass > 0) || outweighs_tail(total - above, total, rules.tail_mass);
      if (is_in_nucleus && score >= fmaxf(kth, best_.value() + rules.log_last_min_p))
        drawn.see(quick::divide(weight_of(score), noise), token);
    }
    return drawn.of_block().token();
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
