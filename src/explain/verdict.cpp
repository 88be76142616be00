#include "explain/verdict.hpp"

#include <algorithm>
#include <optional>
#include <tuple>

namespace opsmith::explain {
namespace {

constexpr size_t kMostQuotes = 4;

struct Finding {
  const CompiledPattern* pattern;
  const Match* match;

  // The last stage, the greatest weight, the first line, and on one line the pattern that asks for most.
  auto rank() const { return std::tuple(match->stage, pattern->weight, ~match->tick, pattern->conditions.size()); }
};

using Findings = std::vector<Finding>;

// Best first.
Findings findings_of(const Rulebook& book, const Matcher& matcher) {
  const auto holds = [&](const Condition& condition) {
    return condition.reach != Reach::kLog || matcher.has_seen(condition.term) != condition.is_negated;
  };
  Findings findings;
  for (size_t index = 0; index < book.patterns.size(); ++index) {
    const CompiledPattern& pattern = book.patterns[index];
    const Match& match = matcher.matches()[index];
    if (match.stage != 0 && std::all_of(pattern.conditions.begin(), pattern.conditions.end(), holds)) {
      findings.push_back({&pattern, &match});
    }
  }
  std::stable_sort(findings.begin(), findings.end(),
                   [](const Finding& one, const Finding& other) { return one.rank() > other.rank(); });
  return findings;
}

std::optional<Finding> best_of(const Findings& findings, Weight least, Weight most) {
  for (const Finding& finding : findings) {
    if (finding.pattern->weight >= least && finding.pattern->weight <= most) return finding;
  }
  return std::nullopt;
}

// A line that tells of success, after which nothing else was begun.
std::optional<Finding> good_end(const Findings& findings, const Matcher& matcher) {
  const auto end = best_of(findings, Weight::kStepDone, Weight::kSuccess);
  return end && end->match->stage == matcher.stage() ? end : std::nullopt;
}

bool has_no_lasting_failure(const Findings& findings) {
  const auto success = best_of(findings, Weight::kSuccess, Weight::kSuccess);
  const auto failure = best_of(findings, Weight::kStepFailed, Weight::kOverriding);
  if (!failure) return true;
  return success && success->match->stage > failure->match->stage &&
         !best_of(findings, Weight::kStepFailed, Weight::kAftermath);
}

std::optional<Finding> decide(const Findings& findings) {
  const auto stop = best_of(findings, Weight::kStepFailed, Weight::kBuildStopped);
  const auto success = best_of(findings, Weight::kSuccess, Weight::kSuccess);
  const auto error = best_of(findings, Weight::kError, Weight::kError);
  const auto is_before = [](const Finding& one, const std::optional<Finding>& other) {
    return other && one.match->stage < other->match->stage;
  };
  auto cause = best_of(findings, Weight::kCompileError, Weight::kOverriding);
  // A doubtful line displaces an earlier, sure one only if a build stopped over it.
  const auto sure = best_of(findings, Weight::kSure, Weight::kOverriding);
  if (sure && !is_before(*sure, success) && !(stop && stop->match->stage == cause->match->stage)) cause = sure;
  if (cause) {
    const bool was_outlived = (is_before(*cause, stop) && cause->pattern->weight < Weight::kSure) ||
                              (is_before(*cause, success) && error && !is_before(*error, success));
    if (!was_outlived) return cause;
  }
  // What is raised after a build has stopped only passes the news on.
  const bool is_news =
      error && stop && stop->pattern->weight == Weight::kBuildStopped && error->match->tick > stop->match->tick;
  if (error && !is_news && !is_before(*error, stop)) return error;
  return stop ? stop : best_of(findings, Weight::kAftermath, Weight::kAftermath);
}

std::vector<Quote> quotes_for(const Finding& chosen, const Findings& findings, const Matcher& matcher) {
  std::vector<Quote> quotes;
  const auto add = [&](const Quote& quote) {
    const auto is_same = [&](const Quote& other) { return other.line == quote.line; };
    if (quote.line != 0 && quotes.size() < kMostQuotes && std::none_of(quotes.begin(), quotes.end(), is_same))
      quotes.push_back(quote);
  };
  add(chosen.match->quote);
  for (const Quote& quote : chosen.match->above) add(quote);
  for (const Condition& condition : chosen.pattern->conditions) {
    if (condition.reach == Reach::kLog && !condition.is_negated) add(matcher.first_line_with(condition.term));
  }
  for (const Finding& other : findings) {
    const bool agrees = other.pattern->rule == chosen.pattern->rule && other.match->stage == chosen.match->stage;
    if (agrees && other.match->tick > chosen.match->tick) add(other.match->quote);
  }
  return quotes;
}

}  // namespace

Verdict reach_verdict(const Rulebook& book, const Matcher& matcher, Run run) {
  const Findings findings = findings_of(book, matcher);
  if (run == Run::kMayHavePassed && has_no_lasting_failure(findings)) {
    const std::optional<Finding> end = good_end(findings, matcher);
    if (!end) return {&book.rule(kInconclusive)};
    return {&book.rule(kNothingFailed), {end->match->quote}};
  }
  const std::optional<Finding> chosen = decide(findings);
  if (!chosen) return {&book.rule(kCauseNotInLog)};
  return {&book.rules[chosen->pattern->rule], quotes_for(*chosen, findings, matcher)};
}

}  // namespace opsmith::explain
