#include "engine/beam_search.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace opsmith::engine {
namespace {

// All beams start alike, so all but the first start with this score, and no real one comes near it.
constexpr float kUnused = -1e9F;

}  // namespace

BeamSearch::BeamSearch(const GenerationPlan& plan, int64_t vocabulary)
    : plan_(plan),
      options_(*plan.beams),
      vocabulary_(vocabulary),
      scores_(plan.rows(), kUnused),
      groups_(plan.rows() / options_.count) {
  for (size_t row = 0; row < scores_.size(); row += options_.count) scores_[row] = 0;
}

int64_t BeamSearch::candidates_for(const GenerationPlan& plan) {
  return std::max<int64_t>(2, 1 + std::ssize(plan.stop_tokens)) * plan.beams->count;
}

void BeamSearch::extend(std::span<const int32_t> candidates, std::span<const float> totals,
                        std::span<const int32_t> survivors) {
  const int64_t beams = options_.count;
  const int64_t count = candidates_for(plan_);
  const int64_t rows = std::ssize(scores_);
  std::vector<Link>& links = steps_.emplace_back();
  for (int64_t row = 0; row < rows; ++row) {
    links.push_back({survivors[rows + row], survivors[row]});
    scores_[row] = totals[row / beams * count + survivors[2 * rows + row]];
  }

  const bool is_last = length() == plan_.max_tokens;
  std::vector<int64_t> order(count);
  for (int64_t index = 0; index < std::ssize(groups_); ++index) {
    Group& group = groups_[index];
    if (group.is_done) continue;
    std::iota(order.begin(), order.end(), index * count);
    if (options_.sorts_draws)
      std::ranges::stable_sort(order, std::greater<>(), [&](int64_t at) { return std::fmax(totals[at], -INFINITY); });
    for (const int64_t at : std::span(order).first(beams)) {
      const Link link{static_cast<int32_t>(index * beams + candidates[at] / vocabulary_),
                      static_cast<int32_t>(candidates[at] % vocabulary_)};
      const bool ends = is_stop(link.token) && totals[at] > kUnused / 2;
      if (ends || (is_last && !options_.like_scorer)) finish(group, totals[at], link);
    }
    group.is_done = cannot_improve(group, options_.like_scorer ? totals[order.front()] : scores_[index * beams]);
    if (!is_last || !options_.like_scorer || group.is_done) continue;
    for (int64_t row = index * beams; row < (index + 1) * beams; ++row) finish(group, scores_[row], links[row]);
  }
}

bool BeamSearch::is_done() const {
  return length() == plan_.max_tokens || std::ranges::all_of(groups_, &Group::is_done);
}

std::vector<Hypothesis> BeamSearch::best() const {
  std::vector<Hypothesis> found;
  size_t width = 0;
  for (const Group& group : groups_) {
    for (const Finished& each : std::span(group.finished).first(options_.returned)) {
      Hypothesis& hypothesis = found.emplace_back(
          Hypothesis{each.score, std::vector<int64_t>(each.length), std::vector<int64_t>(each.length)});
      Link link = each.last;
      for (int64_t step = each.length - 1; step >= 0; --step) {
        hypothesis.tokens[step] = link.token;
        hypothesis.rows[step] = link.parent;
        if (step > 0) link = steps_[step - 1][link.parent];
      }
      if (options_.like_scorer && is_stop(each.last.token)) hypothesis.tokens.back() = plan_.stop_tokens.front();
      width = std::max(width, hypothesis.tokens.size());
    }
  }
  for (Hypothesis& hypothesis : found) hypothesis.tokens.resize(width, plan_.pad_token.value_or(-1));
  return found;
}

void BeamSearch::finish(Group& group, float total, Link last) const {
  const Finished own{per_length(total, length()), length(), last};
  group.finished.insert(
      std::ranges::find_if(group.finished, [&](const Finished& other) { return own.score > other.score; }), own);
  if (std::ssize(group.finished) > options_.count) group.finished.pop_back();
}

bool BeamSearch::cannot_improve(const Group& group, float best_total) const {
  using enum BeamOptions::EarlyStopping;
  if (std::ssize(group.finished) < options_.count) return false;
  if (options_.early_stopping == kOnceFull) return true;
  const bool gains_by_length = options_.early_stopping == kNever && options_.length_penalty > 0;
  return group.finished.back().score >= per_length(best_total, gains_by_length ? plan_.max_tokens : length());
}

bool BeamSearch::is_stop(int64_t token) const { return std::ranges::count(plan_.stop_tokens, token) > 0; }

double BeamSearch::per_length(float total, int64_t length) const {
  return total / std::pow(static_cast<double>(length), options_.length_penalty);
}

}  // namespace opsmith::engine
