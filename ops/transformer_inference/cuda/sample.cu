// Sampling, one block a sequence, with no sort. Top-k and top-p both keep a score if what lies strictly above it weighs
// less than a budget, so each comes down to finding the lowest score that is kept. Top-p may keep only some of the
// tokens with that score, which is looked into only if one of them wins the draw.
#include "common/warp.cuh"
#include "cuda/kernels.cuh"

namespace opsmith::inference {
namespace {

constexpr int kThreads = 1024;

// Unsigned integers that compare as the floats do. Both zeros give the same one.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

// The largest value that the block is shown, and its token: the first, among equals.
struct Best {
  float value = -INFINITY;
  uint32_t token = 0;

  __device__ __forceinline__ void see(float candidate, uint32_t at) {
    if (candidate > value) *this = {candidate, at};
  }

  // The better of two is the larger number.
  __device__ __forceinline__ unsigned long long packed() const {
    return static_cast<unsigned long long>(to_ordered(value)) << 32 | ~token;
  }
  __device__ __forceinline__ static Best unpacked(unsigned long long packed) {
    return {from_ordered(static_cast<uint32_t>(packed >> 32)), ~static_cast<uint32_t>(packed)};
  }

  __device__ Best of_block() const { return unpacked(reduce_block(packed(), Max{})); }
};

// The largest key for which `enough(key)` holds, given that it holds for all below and for 0.
template <class Enough>
__device__ uint32_t bisect(int bits, Enough enough) {
  uint32_t key = 0;
  for (int bit = 31; bit >= 32 - bits; --bit) {
    if (enough(key | 1U << bit)) key |= 1U << bit;
  }
  return key;
}

// The lowest of `scores` that has less than `budget` of weight strictly above it. The budget is above 0.
template <class Weight>
__device__ float lowest_kept(const float* scores, int count, float budget, Weight weight) {
  constexpr int kFewEnoughForPairs = 256;
  if (count <= kFewEnoughForPairs) {
    __shared__ float2 entries[kFewEnoughForPairs];
    const float own = threadIdx.x < count ? scores[threadIdx.x] : INFINITY;
    if (threadIdx.x < count) entries[threadIdx.x] = {own, weight(own)};
    __syncthreads();
    float above = 0;
    for (int other = 0; threadIdx.x < count && other < count; ++other)
      above += entries[other].x > own ? entries[other].y : 0.0F;
    return -reduce_block(above < budget ? -own : -INFINITY, Max{}, -INFINITY);
  }
  const uint32_t key = bisect(32, [&](uint32_t candidate) {
    float from_here_up = 0;
#pragma unroll 8
    for (int index = threadIdx.x; index < count; index += kThreads) {
      const float score = scores[index];
      from_here_up += to_ordered(score) >= candidate ? weight(score) : 0.0F;
    }
    return reduce_block(from_here_up, Sum{}) >= budget;
  });
  return from_ordered(max(key, to_ordered(-INFINITY)));
}

// Copies the scores from `floor` up into `kept`, in an order that is always the same, and returns how many there are.
__device__ int keep_from(uint32_t floor, const float* scores, int count, float* kept) {
  __shared__ int of_warp[kWarpSize];
  int own = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < count; token += kThreads) own += to_ordered(scores[token]) >= floor;
  const int lane = threadIdx.x % kWarpSize;
  int through_own = own;
  for (int offset = 1; offset < kWarpSize; offset *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through_own, offset);
    if (lane >= offset) through_own += earlier;
  }
  if (lane == kWarpSize - 1) of_warp[threadIdx.x / kWarpSize] = through_own;
  __syncthreads();
  int next = through_own - own + reduce_lanes(lane < threadIdx.x / kWarpSize ? of_warp[lane] : 0, Sum{});
#pragma unroll 8
  for (int token = threadIdx.x; own > 0 && token < count; token += kThreads) {
    const float score = scores[token];
    if (to_ordered(score) >= floor) kept[next++] = score;
  }
  __syncthreads();
  return reduce_lanes(of_warp[lane], Sum{});
}

// What top-k and then top-p keep.
struct Cutoff {
  float lowest;
  float budget = INFINITY;  // top-p's, in units of the best token's probability
};

__device__ Cutoff find_cutoff(const Sampling& job, const float* scores, float* scratch, float thread_best, float best) {
  int count = static_cast<int>(job.vocabulary);
  float lowest = -INFINITY;
  if (job.top_k < job.vocabulary) {
    // If k threads each hold a score above some floor, the top k are all above it. Few others are.
    constexpr int kFloorBits = 20;
    const uint32_t floor = bisect(
        kFloorBits, [&](uint32_t key) { return __syncthreads_count(to_ordered(thread_best) >= key) >= job.top_k; });
    count = keep_from(floor, scores, count, scratch);
    scores = scratch;
    lowest = lowest_kept(scores, count, job.top_k, [](float) { return 1.0F; });
  }
  if (job.tail_mass == 0.0F) return {lowest};
  const auto weight = [=](float score) { return score >= lowest ? expf(score - best) : 0.0F; };
  float total = 0;
#pragma unroll 8
  for (int index = threadIdx.x; index < count; index += kThreads) total += weight(scores[index]);
  total = reduce_block(total, Sum{});
  // Not fused, so that 0.7 of ten equal scores is seven.
  const float budget = fmaxf(total - __fmul_rn(job.tail_mass, total), FLT_MIN);
  return {fmaxf(lowest, lowest_kept(scores, count, budget, weight)), budget};
}

// A thread takes every kThreads-th token, and none if its best score is below the cutoff.
__device__ uint32_t draw_token(const float* scores, const float* noise, uint32_t vocabulary, float thread_best,
                               float best, const Cutoff& cutoff) {
  const uint32_t end = thread_best >= cutoff.lowest ? vocabulary : 0;
  const auto draw = [&](uint32_t first_tie) {
    Best drawn;
#pragma unroll 8
    for (uint32_t token = threadIdx.x; token < end; token += kThreads) {
      const float score = scores[token];
      if (score > cutoff.lowest || (score == cutoff.lowest && token >= first_tie))
        drawn.see(Sampling::draw(score - best, noise[token]), token);
    }
    return drawn.of_block().token;
  };
  // A stable ascending sort puts a tie's later tokens above its earlier ones.
  const auto is_dropped = [&](uint32_t tie) {
    float above = 0;
#pragma unroll 8
    for (uint32_t token = threadIdx.x; token < end; token += kThreads) {
      const float score = scores[token];
      if (score > cutoff.lowest || (score == cutoff.lowest && token > tie)) above += expf(score - best);
    }
    return reduce_block(above, Sum{}) >= cutoff.budget;
  };
  const uint32_t winner = draw(0);
  if (cutoff.budget == INFINITY || scores[winner] != cutoff.lowest || !is_dropped(winner)) return winner;
  return draw(1 + bisect(32, [&](uint32_t token) { return token < vocabulary && is_dropped(token); }));
}

// Stores the scores of the tokens `stride` apart from `start` on, and returns the best.
__device__ __forceinline__ Best score_tokens(const Sampling& job, int64_t sequence, int start, int stride) {
  const int vocabulary = static_cast<int>(job.vocabulary);
  const int64_t row = sequence * vocabulary;
  Best own;
  with_element(job.logits.type, [&](auto element) {
    const auto* logits = job.logits.as<decltype(element)>() + row;
    constexpr int kTogether = 8;
    for (int first = start; first < vocabulary; first += kTogether * stride) {
      float logit[kTogether];
      bool repeated[kTogether];
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const int token = min(first + index * stride, vocabulary - 1);
        logit[index] = widen(logits[token]);
        repeated[index] = job.seen[row + token] != 0;
      }
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const int token = first + index * stride;
        if (token >= vocabulary) break;
        const float score = job.forbid_stop && job.stops(token) ? -INFINITY : job.score(logit[index], repeated[index]);
        job.scratch[2 * row + token] = score;
        own.see(score, token);
      }
    }
  });
  return own;
}

// A large vocabulary is scored beforehand, by many blocks.
OPSMITH_INLINE bool is_large(const Sampling& job) { return job.vocabulary > 16 * kThreads; }
constexpr int kScoringWarps = 16;

// Each of the sampling block's threads finds the best of its tokens after the scores: their values, then the tokens.
__device__ __forceinline__ float* thread_bests(const Sampling& job, int64_t sequence) {
  return job.scratch + (2 * sequence + 1) * job.vocabulary;
}

// A block does the scoring of one warp of the sampling block.
__global__ void __launch_bounds__(kScoringWarps* kWarpSize) score(const __grid_constant__ Sampling job) {
  __shared__ unsigned long long of_warps[kScoringWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int thread = blockIdx.y * kWarpSize + lane;
  of_warps[warp][lane] = score_tokens(job, blockIdx.x, warp * kThreads + thread, kScoringWarps * kThreads).packed();
  __syncthreads();
  if (warp > 0) return;
  unsigned long long packed = 0;
  for (const auto& of_warp : of_warps) packed = max(packed, of_warp[lane]);
  const Best best = Best::unpacked(packed);
  thread_bests(job, blockIdx.x)[thread] = best.value;
  thread_bests(job, blockIdx.x)[kThreads + thread] = __uint_as_float(best.token);
}

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ Sampling job) {
  const int64_t sequence = blockIdx.x;
  const int vocabulary = static_cast<int>(job.vocabulary);
  const int64_t row = sequence * vocabulary;
  if (threadIdx.x == 0) job.tokens[sequence] = job.pad_token;
  if (job.status[sequence] != kRunning) return;

  float* scores = job.scratch + 2 * row;
  const float* bests = thread_bests(job, sequence) + threadIdx.x;
  const Best own = is_large(job) ? Best{bests[0], __float_as_uint(bests[kThreads])}
                                 : score_tokens(job, sequence, threadIdx.x, kThreads);
  Best choice = own.of_block();

  if (job.noise != nullptr) {
    const float best = choice.value;
    if (!Sampling::can_draw(best)) {
      if (threadIdx.x == 0) job.status[sequence] = kInvalidScores;
      return;
    }
    const Cutoff cutoff = find_cutoff(job, scores, scores + vocabulary, own.value, best);
    choice.token = draw_token(scores, job.noise + row, vocabulary, own.value, best, cutoff);
  }
  if (threadIdx.x == 0) job.record(sequence, choice.token);
}

}  // namespace

void launch_sampling(const Launcher& launcher, const Sampling& job) {
  if (is_large(job))
    launcher.launch(score,
                    {dim3(static_cast<unsigned>(job.sequences), kThreads / kWarpSize), kScoringWarps * kWarpSize}, job);
  launcher.launch(sample, {static_cast<unsigned>(job.sequences), kThreads}, job);
}

}  // namespace opsmith::inference
