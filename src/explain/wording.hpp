// Fills a rule's texts with a log's own values.
#pragma once

#include "explain/explain.hpp"
#include "explain/verdict.hpp"

namespace opsmith::explain {

// Throws Error if a text names a value that does not exist.
Explanation put_into_words(const Verdict& verdict, const Rulebook& book, const Matcher& matcher);

}  // namespace opsmith::explain
