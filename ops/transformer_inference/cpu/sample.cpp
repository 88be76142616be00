// Sampling, one thread a row. A thread has a slot of the scratch: a row of scores, and as much room for selection. A
// pass over the scores skips the chunks whose largest is too low to matter.
#include <algorithm>
#include <array>
#include <functional>
#include <new>
#include <numeric>
#include <span>

#include "backend.hpp"
#include "cpu/sample_loops.hpp"

namespace opsmith::inference {
namespace {

constexpr int64_t kMaxSlots = 16;

struct Best {
  float value = -INFINITY;
  int32_t token = 0;
};

// As torch.argmax: the first NaN, or else the first of the largest.
Best find_best(const SamplingLoops& loops, Floats values, int32_t count) {
  Best best;
  for (int32_t first = 0; first < count && !std::isnan(best.value); first += kChunkTokens) {
    const float largest = loops.largest(values + first, std::min(kChunkTokens, count - first));
    if (!(largest <= best.value)) best = {largest, first};
  }
  const auto is_best = [&](float value) { return std::isnan(value) || value == best.value; };
  while (!is_best(values.get(best.token))) ++best.token;
  return best;
}

// The `Row` of sample_token.
class ScoredRow {
 public:
  ScoredRow(const SamplingLoops& loops, const Sampling& job, int64_t row, float* slot)
      : loops_(loops),
        job_(job),
        row_(row),
        count_(static_cast<int32_t>(job.vocabulary)),
        logits_(job.logits + row * job.vocabulary),
        scores_(slot),
        room_(slot + job.vocabulary) {}

  // Scores the logits, unless only their best is wanted and they are the scores.
  Best score(const Rules& rules, bool marked, bool best_only) {
    if (best_only && !marked && rules.temperature.value == 1) return find_best(loops_, logits_, count_);
    loops_.divide(logits_, rules.temperature, scores_, count_);
    if (marked) apply_marks(rules);
    const Best best = find_best(loops_, {scores_}, count_);
    best_ = best.value;
    return best;
  }

  float score_of(int32_t token) const { return scores_[token]; }

  // Gathers the scores above the kth largest so far, which rises whenever 2k have been gathered.
  float kth_score(int64_t k, float lowest) {
    float* end = room_;
    const auto keep_k = [&] {
      std::nth_element(room_, room_ + k - 1, end, std::greater<>());
      lowest = room_[k - 1];
      end = room_ + k;
    };
    for_each_chunk(lowest, [&](const ScoreChunk& chunk) {
      end = std::copy_if(chunk.scores, chunk.scores + chunk.count, end, [&](float score) { return score > lowest; });
      if (end - room_ >= 2 * k) keep_k();
    });
    if (end - room_ >= k) keep_k();
    return lowest;
  }

  Tally tally(float score) const {
    Tally tally;
    for_each_chunk(score, [&](const ScoreChunk& chunk) { loops_.tally(chunk, best_, score, tally); });
    return tally;
  }

  Mass mass_from(float lowest) const {
    const Tally found = tally(lowest);
    return found.mass_above + static_cast<Mass>(found.ties) * std::exp(lowest - best_);
  }

  int32_t draw(float lowest) const {
    const Noise noise = Noise::of(job_, row_);
    Best drawn{-1};
    std::array<float, kChunkTokens> weights{};
    for_each_chunk(lowest, [&](const ScoreChunk& chunk) {
      if (!loops_.may_win(chunk, best_, lowest, noise, drawn.value, weights.data())) return;
      for (int32_t token = chunk.first; token < chunk.first + chunk.count; ++token) {
        const float weight = weights[static_cast<size_t>(token - chunk.first)];
        if (noise.given == nullptr && weight < drawn.value * noise.uniform(token)) continue;
        if (const float draw = weight / noise.at(token); draw > drawn.value) drawn = {draw, token};
      }
    });
    return drawn.token;
  }

  void keep_ties(float score, int32_t ties, int32_t kept, float filtered) {
    const std::span order(new (room_) int32_t[static_cast<size_t>(count_)], static_cast<size_t>(count_));
    std::iota(order.begin(), order.end(), 0);
    if (!job_.stable_sort) {
      // torch.sort calls std::sort on the whole row. The same comparisons leave ties in the same order.
      std::replace_if(scores_, scores_ + count_, [&](float own) { return own < filtered; }, -INFINITY);
      std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return scores_[a] < scores_[b]; });
    }
    int32_t left = ties - kept;
    for (const int32_t token : order) {
      if (scores_[token] == score && left-- > 0) scores_[token] = -INFINITY;
    }
  }

  // Fills `top` with the best tokens, the lowest first among equals.
  void find_top(std::span<Best> top) const {
    size_t found = 0;
    float lowest = -INFINITY;
    for_each_chunk(lowest, [&](const ScoreChunk& chunk) {
      for (int32_t token = chunk.first; token < chunk.first + chunk.count; ++token) {
        if (found == top.size() && scores_[token] <= lowest) continue;
        size_t place = found < top.size() ? found++ : found - 1;
        for (; place > 0 && top[place - 1].value < scores_[token]; --place) top[place] = top[place - 1];
        top[place] = {scores_[token], token};
        if (found == top.size()) lowest = top.back().value;
      }
    });
  }

 private:
  // A score is made from its logit, so that a repeated mark changes nothing.
  void apply_marks(const Rules& rules) {
    const auto apply = [&](int32_t token, Mark mark) {
      scores_[token] = mark == Mark::kForbid ? -INFINITY : rules.score(logits_.get(token), true);
    };
    if (job_.is_generation()) {
      const uint8_t* seen = job_.generation.seen + row_ * count_;
      for (int32_t token = 0; token < count_; ++token) {
        if (seen[token] != 0) apply(token, Mark::kPenalize);
      }
    }
    job_.for_each_mark(row_, 0, 1, apply);
  }

  // Visits the chunks with a score from `lowest` up. The visits may raise it.
  template <class Visit>
  void for_each_chunk(const float& lowest, Visit visit) const {
    for (int32_t first = 0; first < count_; first += kChunkTokens) {
      const ScoreChunk chunk{scores_ + first, first, std::min(kChunkTokens, count_ - first)};
      if (lowest <= -FLT_MAX || loops_.largest({scores_ + first}, chunk.count) >= lowest) visit(chunk);
    }
  }

  const SamplingLoops& loops_;
  const Sampling& job_;
  int64_t row_;
  int32_t count_;
  Floats logits_;
  float* scores_;
  float* room_;
  float best_ = 0;
};

void pick_token(const Sampling& job, int64_t row, ScoredRow& scores) {
  if (job.is_generation() && job.generation.status[row] != kRunning) return job.record(row, 0, false, false);
  const Rules rules = Rules::of(job, row);
  const Best best = scores.score(rules, job.has_marks(row), rules.greedy);
  const bool valid = is_distribution(best.value);
  job.record(row, valid && !rules.greedy ? sample_token(scores, rules, best.value) : best.token, !valid, !rules.greedy);
}

void report_logprobs(const Sampling& job, int64_t row, ScoredRow& logits) {
  const float best = logits.score(Rules::raw(), false, false).value;
  if (!is_distribution(best)) return job.record_no_logprobs(row);
  const auto log_total = static_cast<float>(std::log(logits.mass_from(-FLT_MAX)));
  std::array<Best, 1 + kMaxLogprobs> entries;
  const int32_t pick = job.requests.picks[row];
  entries[0] = {logits.score_of(pick), pick};
  const std::span reported(entries.data(), static_cast<size_t>(1 + job.requests.top_count));
  if (reported.size() > 1) logits.find_top(reported.subspan(1));
  int64_t column = 0;
  for (const Best& entry : reported) job.record_logprob(row, column++, entry.token, entry.value - best - log_total);
  const Tally tally = logits.tally(entries[0].value);
  job.requests.picks[2 * job.rows + row] = tally.above + tally.ties;
}

}  // namespace

int64_t sampling_scratch_floats(int64_t rows, int64_t vocabulary) { return std::min(rows, kMaxSlots) * 2 * vocabulary; }

void run(const Context& context, const Sampling& job) {
  const SamplingLoops& loops = OPSMITH_FOR_ISA(context.isa(), sampling_loops)();
  const int64_t slots = std::min({job.rows, kMaxSlots, int64_t{std::max(context.threads(), 1)}});
  context.parallel_for(slots, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * job.rows / slots; row < end * job.rows / slots; ++row) {
      ScoredRow scores(loops, job, row, job.scratch + begin * 2 * job.vocabulary);
      pick_token(job, row, scores);
      if (job.requests.top_tokens != nullptr) report_logprobs(job, row, scores);
    }
  });
}

}  // namespace opsmith::inference
