// Guidance and beam search. A block takes a row, or a group's rows, and thread t their elements t, t + 1024, ...
#include <algorithm>

#include "common/launch.cuh"
#include "cuda/sample_row.cuh"
#include "search.hpp"

namespace opsmith::inference {
namespace {

constexpr int kThreads = 1024;

// Calls use(index, load(index)) for this thread's indices below `count`. A few loads are in flight at once.
template <class Load, class Use>
__device__ __forceinline__ void for_each_own(int count, Load load, Use use) {
  constexpr int kInFlight = 5;  // so that the 8,194 codes of several speech models take two rounds
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    decltype(load(0)) values[kInFlight];
#pragma unroll
    for (int at = 0; at < kInFlight; ++at) values[at] = load(min(first + at * kThreads, count - 1));
#pragma unroll
    for (int at = 0; at < kInFlight; ++at) {
      if (first + at * kThreads < count) use(first + at * kThreads, values[at]);
    }
  }
}

// Outside the loads' loop, so that no branch lies between two of them.
template <class Use>
__device__ __forceinline__ void for_each_logit(Floats logits, int count, Use use) {
  with_element(logits.type, [&](auto element) {
    for_each_own(count, [&](int token) { return widen(logits.as<decltype(element)>()[token]); }, use);
  });
}

__device__ __noinline__ LogSoftmax log_softmax_of(Floats logits, int count) {
  float best = -INFINITY;
  for_each_logit(logits, count, [&](int, float logit) { best = fmaxf(best, logit); });
  best = reduce_block(best, Max{}, -INFINITY);
  float total = 0;
  for_each_logit(logits, count, [&](int, float logit) { total += quick::exp(logit - best); });
  return {best, logf(reduce_block(total, Sum{}))};
}

// Without a softmax, a row is shared among several blocks.
__global__ void __launch_bounds__(kThreads) guide(const __grid_constant__ Guidance job) {
  const int64_t row = blockIdx.x;
  const int count = static_cast<int>(job.vocabulary);
  const LogSoftmax with = job.normalizes ? log_softmax_of(job.positive(row), count) : LogSoftmax{};
  const LogSoftmax without = job.normalizes ? log_softmax_of(job.negative(row), count) : LogSoftmax{};
  for (int token = blockIdx.y * kThreads + threadIdx.x; token < count; token += gridDim.y * kThreads) {
    job.scores[row * count + token] =
        job.mix(with(job.positive(row).get(token)), without(job.negative(row).get(token)));
  }
}

// A row of scores that a block has written. A thread whose own are all too low skips them.
struct FilteredRow {
  const float* scores;
  int count;
  float own_best;
  float best;

  template <class Visit>
  __device__ __forceinline__ void for_each_from(float lowest, Visit visit) const {
    if (own_best < lowest) return;
    for_each_own(
        count, [&](int token) { return scores[token]; },
        [&](int, float score) {
          if (score >= lowest) visit(score);
        });
  }

  // Going down from the best, the score at which the sum of the tokens' weights reaches `target`, or else `lowest`.
  // A token weighs 1, or with a `unit` that times exp(score - best). Integer sums do not depend on their order.
  __device__ __noinline__ float where_sum_reaches(int target, float unit, float lowest) const {
    const uint32_t key = kth_largest(target, [&](uint32_t floor, auto add) {
      for_each_from(fmaxf(lowest, from_ordered(floor)), [&](float score) {
        add(to_ordered(score), unit == 0 ? 1 : __float2int_rn(unit * quick::exp(score - best)));
      });
    });
    return fmaxf(lowest, from_ordered(key));
  }

  __device__ float kth_score(int k, float lowest) const {
    return where_sum_reaches(k, 0, floor_among_threads(k, own_best, lowest, best));
  }

  __device__ float nucleus(float top_p, float lowest) const {
    constexpr float kWhole = 0x1p30F;
    float total = 0;
    for_each_from(lowest, [&](float score) { total += quick::exp(score - best); });
    return where_sum_reaches(max(1, __float2int_ru(top_p * kWhole)), kWhole / reduce_block(total, Sum{}), lowest);
  }

  // Lowers `lowest` until it keeps that many.
  __device__ float keeping(int least, float lowest) const {
    if (__syncthreads_count(own_best >= lowest) >= least) return lowest;
    return fminf(lowest, where_sum_reaches(least, 0, -FLT_MAX));
  }
};

__global__ void __launch_bounds__(kThreads) filter(const __grid_constant__ Filter job) {
  const int64_t row = blockIdx.x;
  const int count = static_cast<int>(job.sampling.vocabulary);
  const Floats logits = job.sampling.logits + row * count;
  float* scores = job.scores + row * count;
  const RowPlan plan = RowPlan::of(job.sampling, row, Pass::kSampling);
  const Rules& rules = plan.rules;
  const LogSoftmax normalized = job.normalizes ? log_softmax_of(logits, count) : LogSoftmax{};
  for_each_logit(logits, count, [&](int token, float logit) { scores[token] = rules.score(normalized(logit), false); });
#pragma unroll 1
  for (int kind = 0; plan.marked && kind < 2; ++kind) {
    __syncthreads();
    job.sampling.for_each_mark(row, threadIdx.x, kThreads, [&](int32_t token, Mark mark) {
      if (mark != static_cast<Mark>(kind)) return;
      scores[token] = mark == Mark::kForbid ? -INFINITY : rules.score(normalized(logits.get(token)), true);
    });
  }
  if (!rules.drops_tokens()) return;
  __syncthreads();

  const auto score_of = [&](int token) { return scores[token]; };
  FilteredRow own{scores, count, -INFINITY, -INFINITY};
  for_each_own(count, score_of, [&](int, float score) { own.own_best = fmaxf(own.own_best, score); });
  own.best = reduce_block(own.own_best, Max{}, -INFINITY);
  if (!is_distribution(own.best)) return;
  float lowest = fmaxf(own.best + rules.log_min_p, -FLT_MAX);
  if (rules.top_k > 0) lowest = own.kth_score(rules.top_k, lowest);
  if (rules.tail_mass > 0) lowest = own.nucleus(1 - rules.tail_mass, own.keeping(job.min_kept, lowest));
  lowest = own.keeping(job.min_kept, fmaxf(lowest, own.best + rules.log_last_min_p));
  for_each_own(count, score_of, [&](int token, float score) {
    if (score < lowest) scores[token] = -INFINITY;
  });
}

// Each thread keeps its best candidate. When that is taken, the whole block looks for that thread's next.
__global__ void __launch_bounds__(kThreads) extend(const __grid_constant__ BeamStep job) {
  const int64_t group = blockIdx.x;
  const auto key_of = [&](int index) { return job.key(group, index / job.vocabulary, index); };
  Best own;
  for_each_own(job.width(), key_of, [&](int index, float key) { own.see(key, index); });
#pragma unroll 1
  for (int place = 0; place < job.count; ++place) {
    const Best taken = own.of_block();
    const int owner = taken.token() % kThreads;
    if (threadIdx.x == kThreads - 1) job.record(group, place, taken.token());
    Best next;
    for (int index = owner + threadIdx.x * kThreads; index < job.width(); index += kThreads * kThreads) {
      const Best other = Best::of(key_of(index), index);
      if (other.packed < taken.packed) next.packed = max(next.packed, other.packed);
    }
    next = next.of_block();
    if (threadIdx.x == owner) own = next;
  }
  for (int place = threadIdx.x; place < job.count; place += kThreads) job.admit(group, place);
}

// A block copies a head of a row's keys or values, in words that every head is aligned to.
template <class Word>
__global__ void fork_page(const __grid_constant__ PageFork job) {
  const int64_t row = blockIdx.y;
  const int32_t full = job.full_pages(row);
  for (int32_t index = threadIdx.x; blockIdx.x == 0 && index < full; index += blockDim.x)
    job.page_table[row * job.table_width + index] = job.inherited(row, index);
  const auto heads = static_cast<unsigned>(job.heads);
  const auto words = static_cast<int>(job.head_bytes(row) / sizeof(Word));
  if (words == 0) return;
  const auto head_in = [&](int32_t page) {
    return static_cast<Word*>(job.head_in(page, blockIdx.x / heads, blockIdx.x % heads));
  };
  const Word* from = head_in(job.inherited(row, full));
  Word* to = head_in(job.own_page(row));
  for (int word = threadIdx.x; word < words; word += blockDim.x) to[word] = from[word];
}

}  // namespace

void run(const Context& context, const Guidance& job) {
  const int64_t pieces = job.normalizes ? 1 : std::min<int64_t>(ceil_div<int64_t>(job.vocabulary, kThreads), 256);
  Launcher(context).launch(guide, {dim3(static_cast<unsigned>(job.rows), static_cast<unsigned>(pieces)), kThreads},
                           job);
}

void run(const Context& context, const Filter& job) {
  Launcher(context).launch(filter, {static_cast<unsigned>(job.sampling.rows), kThreads}, job);
}

void run(const Context& context, const BeamStep& job) {
  Launcher(context).launch(extend, {static_cast<unsigned>(job.groups), kThreads}, job);
}

void run(const Context& context, const PageFork& job) {
  constexpr unsigned kForkThreads = 128;
  const KvCache& cache = job.cache;
  const int64_t strides =
      cache.layer_stride | cache.value_offset | cache.page_stride | cache.head_stride | job.head_size;
  const bool is_vectorised = is_aligned(cache.data.data, 16) && strides * size_of(cache.data.type) % 16 == 0;
  const dim3 blocks(static_cast<unsigned>(job.halves * job.heads), static_cast<unsigned>(job.rows));
  Launcher(context).launch(is_vectorised ? fork_page<uint4> : fork_page<uint16_t>, {blocks, kForkThreads}, job);
}

}  // namespace opsmith::inference
