#include "explain/rulebook.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace opsmith::explain {
namespace {

using Texts = std::vector<std::string>;

Texts product(const Texts& heads, const Texts& tails) {
  Texts joined;
  for (const std::string& head : heads) {
    for (const std::string& tail : tails) joined.push_back(head + tail);
  }
  return joined;
}

std::string_view take(std::string_view& text, size_t count) {
  const std::string_view taken = text.substr(0, count);
  text.remove_prefix(taken.size());
  return taken;
}

bool take_if(std::string_view& text, char mark) { return text.starts_with(mark) && !take(text, 1).empty(); }

}  // namespace

const Rulebook& Rulebook::get() {
  static const Rulebook rulebook(built_in_rules());
  return rulebook;
}

Rulebook::Rulebook(std::string_view text) {
  RuleFile file = parse_rules(text);
  rules = std::move(file.rules);
  words_ = std::move(file.words);
  for (size_t index = 0; index < rules.size(); ++index) {
    for (const Pattern& pattern : rules[index].patterns) add_pattern(index, pattern);
  }
  for (const Value& value : file.values) {
    const uint32_t term = term_for(value.term);
    terms[term].keeps_first_line |= value.scope == Value::Scope::kFirstInLog;
    terms[term].keeps_last_line |= value.scope == Value::Scope::kLastInLog;
    values_and_terms.emplace_back(value, term);
  }
  for (const Context& context : file.contexts) {
    for (const std::string& cause : context.causes) rule(cause);  // throws for a slip
    const uint32_t term = term_for(context.term);
    terms[term].keeps_first_line = true;
    contexts_and_terms.emplace_back(context, term);
  }
  warning = term_for("$warning");
  error = term_for("$error");
  frame = term_for("$frame");
  source = term_for("$source");
  automaton_.emplace(phrases_);
}

const Rule& Rulebook::rule(std::string_view cause) const {
  const auto found = std::find_if(rules.begin(), rules.end(), [&](const Rule& one) { return one.cause == cause; });
  if (found == rules.end()) throw Error("there is no rule " + std::string(cause));
  return *found;
}

uint32_t Rulebook::term_for(std::string_view text) {
  const auto [place, is_new] = terms_by_text_.emplace(text, static_cast<uint32_t>(terms.size()));
  if (is_new) {
    terms.emplace_back();
    for (std::string& phrase : take_alternatives(text)) phrases_.push_back({std::move(phrase), place->second});
    if (!text.empty()) throw Error("a brace is not opened in " + std::string(place->first));
  }
  return place->second;
}

void Rulebook::add_pattern(size_t rule_index, const Pattern& pattern) {
  constexpr std::string_view kAnd = " & ";
  std::vector<Condition> conditions;
  for (std::string_view rest = pattern.conditions; !rest.empty(); take(rest, kAnd.size())) {
    std::string_view text = take(rest, rest.find(kAnd));
    const bool is_negated = take_if(text, '!');
    const Reach reach = take_if(text, '^') ? Reach::kAbove : take_if(text, '@') ? Reach::kLog : Reach::kLine;
    const uint32_t term = term_for(text);
    // A shared word tells the kind of run, and its line would be no evidence.
    terms[term].keeps_first_line |= !is_negated && reach == Reach::kLog && !text.starts_with('$');
    terms[term].keeps_last_line |= !is_negated && reach == Reach::kAbove;
    conditions.push_back({term, reach, is_negated});
  }
  if (conditions.empty() || conditions[0].is_negated || conditions[0].reach != Reach::kLine) {
    throw Error("the pattern \"" + std::string(pattern.conditions) + "\" must begin with a plain term");
  }
  terms[conditions[0].term].begins.push_back(static_cast<uint32_t>(patterns.size()));
  patterns.push_back({rule_index, pattern.weight, std::move(conditions)});
}

// Stops at the end, or at a brace that it did not open.
Texts Rulebook::take_alternatives(std::string_view& text) const {
  Texts all;
  do {
    Texts heads{""};
    while (!text.empty() && text[0] != '|' && text[0] != '}') {
      if (take_if(text, '{')) {
        heads = product(heads, take_alternatives(text));
        if (!take_if(text, '}')) throw Error("a brace is not closed after " + heads[0]);
      } else if (take_if(text, '$')) {
        const std::string_view name = take(text, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_"));
        const auto word = std::find_if(words_.begin(), words_.end(), [&](const Word& one) { return one.name == name; });
        if (word == words_.end()) throw Error("there is no word $" + std::string(name));
        std::string_view meaning = word->term;
        heads = product(heads, take_alternatives(meaning));
      } else if (take_if(text, '\\')) {
        if (!take_if(text, 'x')) throw Error("a backslash must begin a byte such as \\xe9, after " + heads[0]);
        heads = product(heads, {std::string(1, static_cast<char>(std::stoi(std::string(take(text, 2)), nullptr, 16)))});
      } else {
        heads = product(heads, {std::string(take(text, text.find_first_of("{|}$\\")))});
      }
    }
    all.insert(all.end(), heads.begin(), heads.end());
  } while (take_if(text, '|'));
  return all;
}

}  // namespace opsmith::explain
