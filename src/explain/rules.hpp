// What is known about logs, as data. docs/explain.md gives the notation, and says how to add a rule.
#pragma once

#include <string_view>
#include <vector>

namespace opsmith::explain {

// What a line that matches says of the run. From kError on, each weighs more than those before.
enum class Weight {
  kHarmless,      // it only looks like an error
  kStepDone,      // a build or a load came to its end
  kProgress,      // the run outlived what came before
  kSuccess,       // and ended well
  kStepFailed,    // a build step failed, and its output follows
  kBuildStopped,  // a build gave up
  kAftermath,     // something else failed because of the cause
  kError,
  kCompileError,
  kLikely,      // this cause, unless a surer one is there
  kSure,        // this cause, unless another came first
  kOverriding,  // this cause, which makes tools print other errors too
};

// Conditions with " & " between them. The first is a term that the line must have, and should be the rarest. Before
// the others, "^" means here or a few lines above, "@" anywhere in the log, and "!" not.
// A term is phrases with "|" between them, in which "{a|b}" multiplies out and "$name" stands for a Word.
struct Pattern {
  Weight weight;
  std::string_view conditions;
};

// In the texts, "{name}" is a Value, "{word}" is the word in which the pattern's first term ended, and a part in square
// brackets is left out if a value in it is unknown. Between backticks, values are quoted for a shell.
struct Rule {
  std::string_view cause;
  std::vector<Pattern> patterns;
  std::string_view summary;
  std::string_view fix;
};

struct Word {
  std::string_view name;
  std::string_view term;
};

struct Value {
  enum class Shape { kWord, kNextWord, kNextVersion };  // the word that holds the term, or what follows it
  enum class Scope { kEvidence, kLog };

  std::string_view name;
  std::string_view term;
  Shape shape;
  Scope scope = Scope::kEvidence;
};

std::vector<Rule> toolkit_rules();
std::vector<Rule> gpu_rules();
std::vector<Rule> compiler_rules();
std::vector<Rule> package_rules();
std::vector<Rule> system_rules();
std::vector<Rule> loader_rules();
// cause-not-in-log, unknown, none and inconclusive, whose patterns follow the course of a run.
std::vector<Rule> outcome_rules();

std::vector<Word> words();
std::vector<Value> values();

}  // namespace opsmith::explain
