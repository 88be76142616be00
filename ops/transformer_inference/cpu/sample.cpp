// Sampling, one thread a sequence.
#include <algorithm>
#include <cmath>
#include <functional>
#include <new>
#include <numeric>
#include <span>

#include "backend.hpp"

namespace opsmith::inference {
namespace {

void fill_scores(const Sampling& job, int64_t sequence, float* scores) {
  const int64_t row = sequence * job.vocabulary;
  with_element(job.logits.type, [&](auto element) {
    const auto* logits = job.logits.as<decltype(element)>() + row;
    for (int64_t token = 0; token < job.vocabulary; ++token)
      scores[token] = job.score(widen(logits[token]), job.seen[row + token] != 0);
  });
  if (!job.forbid_stop) return;
  for (const int64_t token : std::span(job.stop_tokens, static_cast<size_t>(job.stop_count))) {
    if (token >= 0 && token < job.vocabulary) scores[token] = -INFINITY;
  }
}

// What top-k and then top-p keep.
struct Cutoff {
  float top_k_lowest = -INFINITY;
  float lowest = -INFINITY;
  int64_t dropped_ties = 0;  // of the tokens with the lowest score
};

// `candidates` holds all the scores, and is reordered.
Cutoff find_cutoff(const Sampling& job, float best, std::span<float> candidates) {
  float top_k_lowest = -INFINITY;
  auto end = candidates.end();
  if (job.top_k < job.vocabulary) {
    const auto last = candidates.begin() + (job.top_k - 1);
    std::nth_element(candidates.begin(), last, end, std::greater<>());
    top_k_lowest = *last;
    end = std::partition(last, end, [&](float score) { return score == top_k_lowest; });
  }
  if (job.tail_mass == 0) return {top_k_lowest, top_k_lowest};

  // Rounded where torch's softmax and cumsum round, so that a cut which falls exactly on a token goes the same way.
  std::sort(candidates.begin(), end);
  double total = 0;
  for (auto score = candidates.begin(); score != end; ++score) total += std::exp(*score - best);
  const float unit = 1.0F / static_cast<float>(total);
  auto kept = candidates.begin();
  for (double cumulative = 0; kept + 1 != end; ++kept) {
    cumulative += std::exp(*kept - best) * unit;
    if (static_cast<float>(cumulative) > job.tail_mass) break;
  }
  return {top_k_lowest, *kept, kept - std::lower_bound(candidates.begin(), kept, *kept)};
}

// Gives minus infinity to the tied tokens that come first in the sort. `room` has as many floats as `scores`.
void drop_ties(const Sampling& job, const Cutoff& cutoff, std::span<float> scores, float* room) {
  const std::span order(new (room) int32_t[scores.size()], scores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto score_of = [&](int32_t token) -> float& { return scores[static_cast<size_t>(token)]; };
  if (!job.stable_sort) {
    // torch.sort calls std::sort on the whole row. The same comparisons leave ties in the same order.
    std::replace_if(scores.begin(), scores.end(), [&](float score) { return score < cutoff.top_k_lowest; }, -INFINITY);
    std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return score_of(a) < score_of(b); });
  }
  int64_t left = cutoff.dropped_ties;
  for (const int32_t token : order) {
    if (score_of(token) == cutoff.lowest && left-- > 0) score_of(token) = -INFINITY;
  }
}

int64_t draw_token(std::span<const float> scores, const float* noise, float best, float lowest) {
  size_t choice = 0;
  float highest = -1;
  for (size_t token = 0; token < scores.size(); ++token) {
    if (scores[token] < lowest) continue;
    const float draw = Sampling::draw(scores[token] - best, noise[token]);
    if (draw > highest) {
      highest = draw;
      choice = token;
    }
  }
  return static_cast<int64_t>(choice);
}

void sample_one(const Sampling& job, int64_t sequence) {
  job.tokens[sequence] = job.pad_token;
  if (job.status[sequence] != kRunning) return;
  float* scores = job.scratch + sequence * 2 * job.vocabulary;
  float* end = scores + job.vocabulary;
  fill_scores(job, sequence, scores);
  int64_t choice = std::max_element(scores, end) - scores;
  if (job.noise == nullptr) return job.record(sequence, choice);

  const float best = scores[choice];
  if (!Sampling::can_draw(best)) {
    job.status[sequence] = kInvalidScores;
    return;
  }
  const Cutoff cutoff = find_cutoff(job, best, {end, std::copy(scores, end, end)});
  const float* noise = job.noise + sequence * job.vocabulary;
  choice = draw_token({scores, end}, noise, best, cutoff.lowest);
  // Which of a tie are dropped matters only if one of them wins, which is rare.
  if (scores[choice] == cutoff.lowest && cutoff.dropped_ties > 0) {
    drop_ties(job, cutoff, {scores, end}, end);
    choice = draw_token({scores, end}, noise, best, cutoff.lowest);
  }
  job.record(sequence, choice);
}

}  // namespace

void run(const Context& context, const Sampling& job) {
  context.parallel_for(job.sequences, 1, [&](int64_t begin, int64_t end) {
    for (int64_t sequence = begin; sequence < end; ++sequence) sample_one(job, sequence);
  });
}

}  // namespace opsmith::inference
