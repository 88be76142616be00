// How a token is picked from a row of logits, for both back ends. The rules are transformers', in vLLM's order:
// repetition penalty, temperature, min-p, top-k, top-p. A negative min-p comes last, as transformers' does.
//
// A token's weight is exp(score - best score), and its draw is its weight over standard exponential noise. The largest
// draw among the tokens that are kept is a sample of their softmax, as in torch.multinomial.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/random.hpp"
#include "sampling.hpp"

namespace opsmith::inference {

// A sum of weights. Most GPUs are slow in float64.
#ifdef __CUDACC__
using Mass = float;
#else
using Mass = double;
#endif

// Divides as torch divides a tensor by a number on each device. The last bit decides whether a penalized score ties.
struct Divisor {
  float value;
  float reciprocal;

  OPSMITH_INLINE static Divisor of(double number) {
    if (number == 1) return {1, 1};
    return {static_cast<float>(number), static_cast<float>(1 / number)};
  }

  OPSMITH_INLINE float divide(float score) const {
#ifdef __CUDA_ARCH__
    return score * reciprocal;
#else
    return score / value;
#endif
  }
};

// A row's settings, ready for use. Whatever they hold, a pick ends and is in range.
struct Rules {
  Divisor temperature;
  Divisor repetition_penalty;
  float log_min_p;
  float log_last_min_p;
  float tail_mass;  // 1 - top_p
  int32_t top_k;    // 0 for no limit
  bool greedy;

  OPSMITH_INLINE static Rules of(const SamplingSettings& settings, int64_t vocabulary, bool greedy) {
    const bool has_top_k = settings.top_k >= 1 && settings.top_k < static_cast<double>(vocabulary);
    const float log_min_p = fminf(logf(fabsf(static_cast<float>(settings.min_p))), 0);
    return {.temperature = Divisor::of(settings.temperature > 0 ? settings.temperature : 1),
            .repetition_penalty = Divisor::of(settings.repetition_penalty),
            .log_min_p = settings.min_p > 0 ? log_min_p : -INFINITY,
            .log_last_min_p = settings.min_p < 0 ? log_min_p : -INFINITY,
            .tail_mass = static_cast<float>(1 - settings.top_p),
            .top_k = has_top_k ? static_cast<int32_t>(settings.top_k) : 0,
            .greedy = greedy};
  }

  OPSMITH_INLINE static Rules of(const Sampling& job, int64_t row) {
    const SamplingSettings settings = job.settings_of(row);
    return of(settings, job.vocabulary, job.is_generation() ? job.noise == nullptr : !(settings.temperature > 0));
  }

  // Those under which the scores are the logits.
  OPSMITH_INLINE static Rules raw() { return of({}, 0, true); }

  OPSMITH_INLINE bool drops_tokens() const {
    return top_k > 0 || tail_mass > 0 || fmaxf(log_min_p, log_last_min_p) > -INFINITY;
  }

  OPSMITH_INLINE float score(float logit, bool penalized) const {
    if (penalized) logit = logit < 0.0F ? logit * repetition_penalty.value : repetition_penalty.divide(logit);
    return temperature.divide(logit);
  }
};

// Where NaN counts as the best of all, as in torch.argmax.
OPSMITH_INLINE bool is_distribution(float best_score) { return best_score > -INFINITY && best_score < INFINITY; }

// A row's noise: the caller's, or a pure function of the seed, the draw number and the token.
struct Noise {
  const float* given;
  RandomKey key;

  OPSMITH_INLINE static Noise of(const Sampling& job, int64_t row) {
    if (job.is_generation()) return {job.noise + row * job.vocabulary, RandomKey(0)};
    const int64_t* stream = job.requests.streams + 2 * row;
    if (job.noise != nullptr) return {job.noise + stream[0] * job.vocabulary, RandomKey(0)};
    return {nullptr, RandomKey(static_cast<uint64_t>(stream[0])).with(static_cast<uint64_t>(stream[1]))};
  }

  // In (0, 1), and below the token's noise. An unlikely token wins by small noise, so all 32 bits count near 0: with
  // 24, none of a large vocabulary's tokens below a probability of 2^-24 would get its share.
  OPSMITH_INLINE float uniform(int32_t token) const {
    return (static_cast<float>(key.draw(static_cast<uint32_t>(token))) + 0.5F) * 0x1.fffffep-33F;
  }

  OPSMITH_INLINE float at(int32_t token) const {
    if (given == nullptr) return -log1pf(-uniform(token));
    return given[token] > FLT_MIN ? given[token] : FLT_MIN;
  }
};

// A row's tokens, as they stand to one score.
struct Tally {
  Mass mass_above = 0;
  int32_t above = 0;
  int32_t ties = 0;
};

// Rounded where torch's softmax and cumsum round, so that a cut which falls exactly on a token goes the same way.
OPSMITH_INLINE bool outweighs_tail(Mass from_here_down, Mass total, float tail_mass) {
  return static_cast<float>(from_here_down * (1.0F / static_cast<float>(total))) > tail_mass;
}

// Top-p sorts the scores in ascending order, and drops them while their cumulative probability is at most 1 - top_p.
// The last always stays. This gives how many of a tie stay, each of which has `weight`.
OPSMITH_INLINE int32_t ties_in_nucleus(const Tally& tally, float weight, Mass total, float tail_mass) {
  int32_t kept = tally.above == 0 ? 1 : 0;
  for (int32_t most = tally.ties; kept < most;) {
    const int32_t middle = kept + (most - kept) / 2;
    const Mass from_here_down = total - tally.mass_above - static_cast<Mass>(middle) * weight;
    if (outweighs_tail(from_here_down, total, tail_mass)) {
      kept = middle + 1;
    } else {
      most = middle;
    }
  }
  return kept;
}

// Samples a row whose best score is finite. `Row` is the back end's view of the scores:
//
//   float score_of(token)
//   float kth_score(k, lowest)                   the kth largest from `lowest` up, or `lowest` if there are fewer
//   Mass mass_from(lowest)                       the weight of the scores from `lowest` up
//   Tally tally(score)
//   int32_t draw(lowest)                         the largest draw from `lowest` up; the lowest token among equals
//   void keep_ties(score, ties, kept, filtered)  leaves those of a tie that a sort puts last, once the scores below
//                                                `filtered` have become minus infinity
//
// Top-p needs no sort. If the winner among all tokens lies in the nucleus, it is the winner there too, which happens
// with probability top_p. If not, nor does any lower score, so the draw is repeated above it with the same noise.
#if defined(__NVCC__) && defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class Row>
OPSMITH_INLINE int32_t sample_token(Row& row, const Rules& rules, float best) {
  float filtered = fmaxf(best + rules.log_min_p, -FLT_MAX);
  if (rules.top_k > 0) filtered = row.kth_score(rules.top_k, filtered);
  bool cuts = rules.tail_mass > 0;
  const Mass total = cuts ? row.mass_from(filtered) : 0;
  for (float lowest = fmaxf(filtered, best + rules.log_last_min_p);;) {
    const int32_t winner = row.draw(lowest);
    if (!cuts) return winner;
    const float score = row.score_of(winner);
    const Tally tally = row.tally(score);
    const int32_t kept = ties_in_nucleus(tally, expf(score - best), total, rules.tail_mass);
    if (kept >= tally.ties) return winner;
    if (kept > 0) {
      row.keep_ties(score, tally.ties, kept, filtered);
      lowest = score;
      cuts = false;
    } else {
      // A thread that flushes subnormal numbers to zero would never get past them.
      lowest = fminf(fabsf(score) < FLT_MIN ? FLT_MIN : nextafterf(score, INFINITY), best);
    }
  }
}

}  // namespace opsmith::inference
