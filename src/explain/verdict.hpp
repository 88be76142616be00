// Chooses among the patterns that a log matched.
#pragma once

#include <vector>

#include "explain/explain.hpp"
#include "explain/matcher.hpp"

namespace opsmith::explain {

struct Verdict {
  const Rule* rule = nullptr;
  std::vector<Quote> quotes{};  // the line that decided, then those that support it
  bool is_sure = true;
  const Context* context = nullptr;
};

Verdict reach_verdict(const Rulebook& book, const Matcher& matcher, Run run);

}  // namespace opsmith::explain
