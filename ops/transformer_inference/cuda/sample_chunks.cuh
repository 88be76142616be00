// A row of logits as chunks of 256 tokens. A warp takes a chunk, and lane l its tokens l, l + 32, ... l + 224. One read
// of the logits summarizes every chunk; after that, only the chunks that can matter are read again.
#pragma once

#include "common/quick_math.hpp"
#include "common/warp.cuh"
#include "sampling_rules.hpp"

namespace opsmith::inference {

inline constexpr int kLaneTokens = 8;
inline constexpr int kChunkTokens = kLaneTokens * kWarpSize;

// Unsigned integers that compare as the floats do. Both zeros give the same one, and NaN the largest: the addition
// makes any NaN 0x7fffffff. 0 is below all, and gives NaN back.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0F));
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

// The largest value that is shown, and its token: the lowest, among equals.
struct Best {
  unsigned long long packed = 0;  // the better of two is the larger number

  __device__ __forceinline__ static Best of(float value, int32_t token) {
    return {static_cast<unsigned long long>(to_ordered(value)) << 32 | ~static_cast<uint32_t>(token)};
  }

  __device__ __forceinline__ void see(float value, int32_t token) { packed = max(packed, of(value, token).packed); }
  __device__ __forceinline__ float value() const { return from_ordered(static_cast<uint32_t>(packed >> 32)); }
  __device__ __forceinline__ int32_t token() const { return static_cast<int32_t>(~packed); }

  __device__ __forceinline__ Best of_warp() const {
#if __CUDA_ARCH__ >= 800
    const auto own = static_cast<uint32_t>(packed >> 32);
    const uint32_t high = __reduce_max_sync(kAllLanes, own);
    const uint32_t low = __reduce_max_sync(kAllLanes, own == high ? static_cast<uint32_t>(packed) : 0);
    return {static_cast<unsigned long long>(high) << 32 | low};
#else
    return {reduce_lanes(packed, Max{})};
#endif
  }

  __device__ Best of_block() const { return {reduce_block(packed, Max{})}; }
};

// Weights and draws here are relative to the chunk's own best score. What the row does not need is left unwritten.
struct ChunkSummary {
  float best;
  int32_t best_token;
  float mass;
  float draw;  // the largest
  int32_t winner;
  float winner_score;
  uint16_t marks[kWarpSize];  // for each lane, a bit for each penalized token, then for each forbidden one
};

OPSMITH_INLINE int chunks_of(int64_t vocabulary) {
  return static_cast<int>(ceil_div<int64_t>(vocabulary, kChunkTokens));
}

__device__ __forceinline__ uint32_t mark_bit(int index, Mark mark) {
  return 1U << (index + static_cast<int>(mark) * kLaneTokens);
}

__device__ __forceinline__ float score_with(const Rules& rules, float logit, uint32_t marks, int index) {
  if ((marks & mark_bit(index, Mark::kForbid)) != 0) return -INFINITY;
  return rules.score(logit, (marks & mark_bit(index, Mark::kPenalize)) != 0);
}

// A lane's share of a chunk: logits, and then scores. Past the vocabulary they are minus infinity.
struct LaneTokens {
  int32_t first;
  float values[kLaneTokens];

  __device__ __forceinline__ LaneTokens(const Sampling& job, int64_t row, int chunk)
      : first(chunk * kChunkTokens + static_cast<int>(threadIdx.x % kWarpSize)) {
    const int left = static_cast<int>(job.vocabulary) - first;
    with_element(job.logits.type, [&](auto element) {
      using Element = decltype(element);
      const Element* from = job.logits.as<Element>() + row * job.vocabulary + first;
      const Element absent = round_to<Element>(-INFINITY);
      Element logits[kLaneTokens];
#pragma unroll
      for (int index = 0; index < kLaneTokens; ++index)
        logits[index] = index * kWarpSize < left ? from[index * kWarpSize] : absent;
#pragma unroll
      for (int index = 0; index < kLaneTokens; ++index) values[index] = widen(logits[index]);
    });
  }

  __device__ __forceinline__ int32_t token(int index) const { return first + index * kWarpSize; }

  __device__ __forceinline__ void score(const Rules& rules, uint32_t marks) {
    if (marks == 0) {
#pragma unroll
      for (float& value : values) value = rules.score(value, false);
    } else {
#pragma unroll
      for (int index = 0; index < kLaneTokens; ++index) values[index] = score_with(rules, values[index], marks, index);
    }
  }
};

// This thread's marks, where the block's warps take the chunks from `first_chunk` on. Every block goes through all of
// the row's marks, so that none waits for another and nothing has to be cleared between steps.
template <int MaxThreads>
__device__ uint32_t gather_marks(const Sampling& job, int64_t row, int first_chunk, const LaneTokens& own) {
  __shared__ uint32_t of_thread[MaxThreads];
  uint32_t marks = 0;
  if (job.is_generation()) {
#pragma unroll
    for (int index = 0; index < kLaneTokens; ++index) {
      if (own.token(index) < job.vocabulary && job.generation.seen[row * job.vocabulary + own.token(index)] != 0)
        marks |= mark_bit(index, Mark::kPenalize);
    }
  }
  of_thread[threadIdx.x] = marks;
  __syncthreads();
  job.for_each_mark(row, threadIdx.x, blockDim.x, [&](int32_t token, Mark mark) {
    const auto offset = static_cast<uint32_t>(token - first_chunk * kChunkTokens);
    if (offset >= blockDim.x * kLaneTokens) return;
    atomicOr(&of_thread[offset / kChunkTokens * kWarpSize + offset % kWarpSize],
             mark_bit(offset % kChunkTokens / kWarpSize, mark));
  });
  __syncthreads();
  return of_thread[threadIdx.x];
}

// Sampling scores the logits by the row's rules. Logprobs take them raw.
enum class Pass : uint8_t { kSampling, kLogprobs };

struct RowPlan {
  Rules rules;
  bool marked;

  // One thread makes it for the block, since the settings are float64. It is a barrier.
  __device__ __forceinline__ static RowPlan of(const Sampling& job, int64_t row, Pass pass) {
    if (pass == Pass::kLogprobs) return {Rules::raw(), false};
    __shared__ RowPlan plan;
    if (threadIdx.x == 0) plan.rules = Rules::of(job, row);
    if (threadIdx.x == blockDim.x - 1) plan.marked = job.has_marks(row);
    __syncthreads();
    return plan;
  }
};

// Each warp summarizes a chunk, from `first_chunk` on. `summaries` are the row's.
template <Pass Kind, int MaxThreads>
__device__ __forceinline__ RowPlan summarize_chunks(const Sampling& job, int64_t row, int first_chunk,
                                                    ChunkSummary* summaries) {
  const int lane = threadIdx.x % kWarpSize;
  const int chunk = first_chunk + threadIdx.x / kWarpSize;
  LaneTokens own(job, row, chunk);
  const RowPlan plan = RowPlan::of(job, row, Kind);
  const uint32_t marks = plan.marked ? gather_marks<MaxThreads>(job, row, first_chunk, own) : 0;
  if (chunk >= chunks_of(job.vocabulary)) return plan;
  ChunkSummary& summary = summaries[chunk];
  if (plan.marked) summary.marks[lane] = static_cast<uint16_t>(marks);
  own.score(plan.rules, marks);

  Best best;
#pragma unroll
  for (int index = 0; index < kLaneTokens; ++index) {
    if (own.token(index) < static_cast<int>(job.vocabulary)) best.see(own.values[index], own.token(index));
  }
  best = best.of_warp();
  if (lane == 0) {
    summary.best = best.value();
    summary.best_token = best.token();
  }
  if ((Kind == Pass::kSampling && plan.rules.greedy) || !is_distribution(best.value())) return plan;

  float weights[kLaneTokens];
  float mass = 0;
#pragma unroll
  for (int index = 0; index < kLaneTokens; ++index)
    mass += weights[index] = quick::exp(own.values[index] - best.value());
  mass = reduce_lanes(mass, Sum{});
  if (lane == 0) summary.mass = mass;
  if (Kind == Pass::kLogprobs) return plan;

  const Noise noise = Noise::of(job, row);
  Best drawn;
#pragma unroll
  for (int index = 0; index < kLaneTokens; ++index) {
    const float own_noise = noise.at(min(own.token(index), static_cast<int>(job.vocabulary) - 1));
    if (own.values[index] > -INFINITY) drawn.see(quick::divide(weights[index], own_noise), own.token(index));
  }
  drawn = drawn.of_warp();
#pragma unroll
  for (int index = 0; index < kLaneTokens; ++index) {
    if (own.token(index) != drawn.token()) continue;
    summary.draw = drawn.value();
    summary.winner = drawn.token();
    summary.winner_score = own.values[index];
  }
  return plan;
}

}  // namespace opsmith::inference
