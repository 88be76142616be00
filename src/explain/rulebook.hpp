// The rules, compiled for matching.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "explain/automaton.hpp"
#include "explain/rules.hpp"

namespace opsmith::explain {

enum class Reach { kLine, kAbove, kLog };

struct Condition {
  uint32_t term;
  Reach reach;
  bool is_negated;
};

struct CompiledPattern {
  size_t rule;
  Weight weight;
  std::vector<Condition> conditions;
};

struct Term {
  std::vector<uint32_t> begins{};  // the patterns whose first condition it is
  bool keeps_first_line = false;
  bool keeps_last_line = false;
};

class Rulebook {
 public:
  // Throws Error if a rule is malformed. `text` must outlive the book.
  explicit Rulebook(std::string_view text);
  // Of the built-in rules, made on first use.
  static const Rulebook& get();

  const Automaton& automaton() const { return *automaton_; }
  const Rule& rule(std::string_view cause) const;

  std::vector<Rule> rules;
  std::vector<CompiledPattern> patterns;
  std::vector<Term> terms;
  std::vector<std::pair<Value, uint32_t>> values_and_terms;
  std::vector<std::pair<Context, uint32_t>> contexts_and_terms;

  // The terms that tell what kind of line this is.
  uint32_t warning = 0;
  uint32_t error = 0;
  uint32_t frame = 0;
  uint32_t source = 0;

 private:
  uint32_t term_for(std::string_view text);
  void add_pattern(size_t rule_index, const Pattern& pattern);
  std::vector<std::string> take_alternatives(std::string_view& text) const;

  std::vector<Word> words_;
  std::map<std::string_view, uint32_t> terms_by_text_;
  std::vector<Phrase> phrases_;
  std::optional<Automaton> automaton_;
};

}  // namespace opsmith::explain
