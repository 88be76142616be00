#include <algorithm>
#include <cmath>
#include <functional>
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

// The lowest score that top-k and then top-p keep. `candidates` holds all the scores, and is reordered.
float cutoff(const Sampling& job, float best, std::span<float> candidates) {
  float lowest = -INFINITY;
  auto end = candidates.end();
  if (job.top_k < job.vocabulary) {
    const auto last = candidates.begin() + (job.top_k - 1);
    std::nth_element(candidates.begin(), last, end, std::greater<>());
    lowest = *last;
    end = std::partition(last, end, [&](float score) { return score == lowest; });
  }
  if (job.top_p == 1.0F) return lowest;

  std::sort(candidates.begin(), end, std::greater<>());
  double total = 0;
  for (auto score = candidates.begin(); score != end; ++score) total += std::exp(*score - best);
  double above = 0;
  for (auto score = candidates.begin(); score != end; ++score) {
    above += std::exp(*score - best);
    if (above >= job.top_p * total) return *score;
  }
  return lowest;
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
  const float lowest = cutoff(job, best, {end, std::copy(scores, end, end)});
  float highest = -1;
  for (int64_t token = 0; token < job.vocabulary; ++token) {
    if (scores[token] < lowest) continue;
    const float draw = Sampling::draw(scores[token] - best, job.noise[sequence * job.vocabulary + token]);
    if (draw > highest) {
      highest = draw;
      choice = token;
    }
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
