#include "engine/generation.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <utility>

#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

using runtime::refuse;

void check_prompt(const Prompt& prompt, const Model& model) {
  if (prompt.length < 1 || prompt.copies < 1) refuse("a prompt is empty; it needs at least one token");
  if (prompt.embeddings == nullptr && std::ssize(prompt.tokens) != prompt.length) refuse("a prompt lacks its tokens");
  for (const int32_t token : prompt.tokens) {
    if (token >= 0 && token < model.embeddings) continue;
    refuse("the input holds token " + std::to_string(token) + ", but the model has only 0 to " +
           std::to_string(model.embeddings - 1));
  }
}

GenerationPlan checked(GenerationPlan plan, const Model& model) {
  // To the op, a negative mark means a token on the device.
  const auto is_negative = [](int32_t token) { return token < 0; };
  for (std::vector<Prompt>* list : {&plan.prompts, &plan.negatives}) {
    for (Prompt& prompt : *list) {
      check_prompt(prompt, model);
      std::erase_if(prompt.penalized, is_negative);
    }
  }
  for (Rules& rules : plan.stages) {
    for (Ban& ban : rules.bans) std::erase_if(ban.tokens, is_negative);
  }
  if (plan.stages.empty() || plan.stages.size() > (plan.beams ? 1 : 2)) refuse("the plan has too many stages, or none");
  if (!plan.negatives.empty() && (std::ssize(plan.negatives) != plan.rows() || plan.beams))
    refuse("guidance needs a negative prompt for each row, and takes no beams");
  if (const auto& beams = plan.beams;
      beams && (beams->returned < 1 || beams->returned > beams->count || plan.rows() % beams->count != 0)) {
    refuse("the rows must be whole groups of beams, of which from one to all are returned");
  }
  return plan;
}

[[noreturn]] void fail_to_sample(int64_t token) {
  throw runtime::CallError(OPSMITH_FAILED,
                           "cannot sample: the scores for new token " + std::to_string(token) +
                               " are not finite, or allow no token; check the weights, or use a wider dtype");
}

}  // namespace

Generation::Generation(Model model, GenerationPlan plan, GenerationMemory& memory)
    : model_(std::move(model)),
      plan_(checked(std::move(plan), model_)),
      memory_(memory),
      batch_(model_, plan_, memory),
      picker_(model_, plan_, memory),
      computed_rows_(plan_.rows()),
      tokens_(plan_.rows()),
      finished_(plan_.rows()) {
  if (plan_.beams) beams_.emplace(plan_, model_.vocabulary);
  std::iota(computed_rows_.begin(), computed_rows_.end(), 0);
  for (const Prompt& prompt : plan_.prompts) {
    penalized_.insert(penalized_.end(), prompt.copies, prompt.penalized);
    spared_.insert(spared_.end(), prompt.copies, prompt.spared);
  }
}

Generation::~Generation() {
  try {
    memory_.wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed no longer uses the buffers
  }
}

OpCaller Generation::caller(const runtime::Resources& resources) const {
  return {*model_.op, {.stream = memory_.stream().handle(), .isa = resources.isa, .threads = resources.threads}};
}

std::vector<int64_t> Generation::start(const runtime::Resources& resources) {
  return batch_.start_prefill(caller(resources));
}

void Generation::advance(const States& states, const runtime::Resources& resources) {
  const OpCaller op = caller(resources);
  if (picks_ == 0) {
    batch_.finish_prefill(op, states);
  } else {
    decode(op, states);
  }
  if (plan_.negatives.empty()) return;
  const int64_t rows = std::ssize(computed_rows_);
  op.call("guide", OpCaller::view(plan_.logits, plan_.logits_type, {2 * rows, model_.vocabulary}), plan_.guidance_scale,
          plan_.guidance_normalizes, OpCaller::view(plan_.scores, Type::kFloat32, {rows, model_.vocabulary}));
}

void Generation::decode(const OpCaller& op, const States& states) {
  computed_rows_.clear();
  std::vector<int32_t> tokens;
  for (int32_t index = 0; index < std::ssize(picked_rows_); ++index) {
    const int64_t row = picked_rows_[index];
    if (finished_[row] && !plan_.computes_finished) continue;
    computed_rows_.push_back(row);
    // A row that has just finished still takes its last token.
    const bool is_known = collected_ == picks_ || (finished_[row] && plan_.pad_token);
    const int64_t known = collected_ == picks_ ? tokens_[row] : plan_.pad_token.value_or(0);
    tokens.push_back(is_known ? static_cast<int32_t>(std::clamp<int64_t>(known, 0, model_.embeddings - 1))
                              : -1 - index);
  }
  std::vector<int64_t> rows = computed_rows_;
  for (size_t index = 0; index < computed_rows_.size() && !plan_.negatives.empty(); ++index) {
    rows.push_back(std::ssize(tokens_) + computed_rows_[index]);
    tokens.push_back(tokens[index]);
  }
  batch_.decode(op, rows, tokens, picker_.line(0), beams_ ? std::optional(picker_.line(1)) : std::nullopt, states);
}

void Generation::pick(const runtime::Resources& resources) {
  if (beams_ && picks_ > 0) batch_.inherit(parents_);
  picked_rows_ = computed_rows_;
  picker_.launch(caller(resources), picks_++, picked_rows_, penalized_,
                 beams_ ? beams_->scores() : std::span<const float>());
}

void Generation::collect() {
  picker_.wait();
  if (++collected_ == 1 && plan_.penalizes_prompt_once) penalized_.assign(tokens_.size(), {});
  if (beams_) {
    collect_beams();
  } else {
    collect_tokens();
  }
}

void Generation::collect_tokens() {
  const std::span<const int32_t> picks = picker_.picks();
  std::ranges::fill(tokens_, plan_.pad_token.value_or(0));
  for (size_t index = 0; index < picked_rows_.size(); ++index) {
    const int64_t row = picked_rows_[index];
    if (finished_[row] && plan_.pad_token) continue;
    // Without noise the pick is torch.argmax's, whatever the scores.
    if (plan_.noise != nullptr && picks[picked_rows_.size() + index] != 0) fail_to_sample(collected_);
    tokens_[row] = picks[index];
    if (collected_ > spared_[row]) penalized_[row].push_back(picks[index]);
    if (std::ranges::count(plan_.stop_tokens, picks[index]) > 0) stop(row);
  }
}

void Generation::collect_beams() {
  const std::span<const int32_t> survivors = picker_.picks();
  const size_t rows = tokens_.size();
  for (int64_t group = 0; plan_.noise != nullptr && group < plan_.rows() / plan_.beams->count; ++group) {
    // A constraint may allow fewer sequences than there are beams. Once those have ended, nothing is left to draw.
    const float best = picker_.totals()[group * BeamSearch::candidates_for(plan_)];
    const bool is_exhausted = std::isinf(best) && best < 0 && beams_->has_finished(group);
    if (!std::isfinite(best) && !is_exhausted) fail_to_sample(collected_);
  }
  beams_->extend(picker_.candidates(), picker_.totals(), survivors);
  tokens_.assign(survivors.begin(), survivors.begin() + std::ssize(tokens_));
  parents_.assign(survivors.begin() + std::ssize(tokens_), survivors.begin() + 2 * std::ssize(tokens_));
  std::vector<std::vector<int32_t>> inherited(rows);
  for (size_t row = 0; row < rows && plan_.stages.front().repetition_penalty != 1; ++row) {
    inherited[row] = penalized_[parents_[row]];
    if (collected_ > spared_[row]) inherited[row].push_back(survivors[row]);
  }
  penalized_ = std::move(inherited);
}

void Generation::stop(int64_t row) {
  finished_.at(row) = true;
  if (plan_.computes_finished) return;
  batch_.drop(row);
  if (!plan_.negatives.empty()) batch_.drop(std::ssize(tokens_) + row);
}

bool Generation::is_finished() const {
  return beams_ ? beams_->is_done() : std::ranges::find(finished_, false) == finished_.end();
}

}  // namespace opsmith::engine
