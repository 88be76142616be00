#include "engine/scheduler.hpp"

#include <algorithm>

namespace opsmith::engine {
namespace {

using Stage = Sequence::Stage;

// The last token is never computed.
int64_t tokens_to_compute(const Sequence& sequence) {
  return sequence.length() < sequence.max_length ? sequence.length() - sequence.computed : 0;
}

void append_chunk(Step& step, const SequencePtr& sequence, int64_t count) {
  const bool samples = sequence->computed + count == sequence->length();
  step.chunks.push_back({sequence, sequence->computed, count, samples});
  step.decodes += count == 1 ? 1 : 0;
  step.tokens += count;
  step.rows += samples ? 1 : 0;
}

}  // namespace

void Scheduler::add(std::span<const SequencePtr> samples) {
  Sequence& first = *samples.front();
  enqueue(samples.front());
  first.held.assign(samples.begin() + 1, samples.end());
  if (!first.root || first.prompt_length <= pool_.page_size()) release_held(first);
}

Step Scheduler::schedule(int64_t token_budget) {
  Step step;
  step.chunks.reserve(running_.size());
  admit(step, schedule_running(step, token_budget));
  if (step.decodes < std::ssize(step.chunks)) {
    std::ranges::stable_partition(step.chunks, [](const Chunk& chunk) { return chunk.count == 1; });
  }
  return step;
}

int64_t Scheduler::schedule_running(Step& step, int64_t budget) {
  // The decodes' share is set aside, so that a long prompt does not stall them.
  const int64_t decodes =
      std::ranges::count_if(running_, [](const auto& other) { return tokens_to_compute(*other) == 1; });
  int64_t for_decodes = std::min(decodes, budget);
  int64_t for_prompts = std::max<int64_t>(budget - decodes, 0);

  const int64_t preemptions_before = preemptions_;
  bool short_of_pages = false;
  for (size_t index = 0; index < running_.size(); ++index) {
    const int64_t wanted = tokens_to_compute(*running_[index]);
    int64_t& share = wanted == 1 ? for_decodes : for_prompts;
    const int64_t allowed = std::min(wanted, share);
    if (allowed == 0) continue;
    const int64_t count = make_room(step, index, allowed);
    short_of_pages |= count < allowed;
    share -= count;
    if (count > 0) append_chunk(step, running_[index], count);
  }
  return short_of_pages || preemptions_ > preemptions_before ? 0 : for_prompts;
}

void Scheduler::admit(Step& step, int64_t budget) {
  if (waiting_.empty()) return;
  // Held samples have their places kept, so that they run while the prompt's pages are still there.
  int64_t places = running();
  for (const SequencePtr& sequence : running_) places += std::ssize(sequence->held);

  while (budget > 0 && !waiting_.empty() && places < options_.max_sequences) {
    const SequencePtr sequence = waiting_.begin()->second;
    if (tokens_to_compute(*sequence) == 0) return;  // preempted with its last token pending
    tables_.match_prefix(*sequence);
    // A spare page for each running sequence makes it unlikely that the newcomer is preempted at once.
    if (!running_.empty() && tables_.missing(*sequence) + running() > pool_.available()) {
      tables_.clear(*sequence);
      return;
    }
    waiting_.erase(waiting_.begin());
    running_.push_back(sequence);
    sequence->stage = Stage::kRunning;
    places += 1 + std::ssize(sequence->held);
    prefix_hit_tokens_ += sequence->computed;
    if (!sequence->cached_tokens) sequence->cached_tokens = sequence->computed;

    const int64_t allowed = std::min(tokens_to_compute(*sequence), budget);
    const int64_t count = make_room(step, running_.size() - 1, allowed);
    if (count > 0) append_chunk(step, sequence, count);
    if (count < allowed) return;
    budget -= count;
  }
}

// How many of `count` tokens get room. Younger sequences are preempted only until one does. With none, the sequence
// may itself have been preempted.
int64_t Scheduler::make_room(Step& step, size_t index, int64_t count) {
  Sequence& sequence = *running_[index];
  while (true) {
    if (const int64_t room = tables_.extend(sequence, count); room > 0) return room;
    if (running_.size() == 1) {
      // A pending token may be a stop token, which needs no page.
      if (sequence.pending == 0) step.out_of_pages.push_back(running_[index]);
      return 0;
    }
    requeue_youngest();
    if (index == running_.size()) return 0;
  }
}

void Scheduler::requeue_youngest() {
  enqueue(running_.back());
  tables_.clear(*running_.back());
  running_.pop_back();
  ++preemptions_;
}

void Scheduler::launched(const Step& step) {
  int32_t row = 0;
  for (const Chunk& chunk : step.chunks) {
    Sequence& sequence = *chunk.sequence;
    sequence.computed += chunk.count;
    tables_.advance(sequence);
    if (!chunk.samples) continue;
    ++sequence.pending;
    sequence.pending_row = row++;
    release_held(sequence);
    if (sequence.length() != options_.restart_length) continue;
    tables_.clear(sequence);
    if (sequence.root) sequence.root = sequence.restart_root;
    tables_.match_prefix(sequence);
  }
}

void Scheduler::accept(Sequence& sequence, int32_t token) {
  sequence.generated.push_back(token);
  --sequence.pending;
  tables_.advance(sequence);
}

void Scheduler::restart_unshared(const SequencePtr& sequence) {
  for (const PageId page : std::span(sequence->pages).subspan(sequence->released_pages)) pool_.withdraw(page);
  tables_.clear(*sequence);
  sequence->root.reset();
  sequence->pending = 0;
  std::erase(running_, sequence);
  enqueue(sequence);
}

void Scheduler::end(Sequence& sequence) {
  const Stage stage = std::exchange(sequence.stage, Stage::kEnded);
  tables_.clear(sequence);
  release_held(sequence);
  if (stage == Stage::kWaiting) waiting_.erase({sequence.id, sequence.sample});
  if (stage == Stage::kRunning) running_.erase(std::ranges::find(running_, &sequence, &SequencePtr::get));
}

void Scheduler::enqueue(const SequencePtr& sequence) {
  waiting_.emplace(std::pair(sequence->id, sequence->sample), sequence);
  sequence->stage = Stage::kWaiting;
}

void Scheduler::release_held(Sequence& sequence) {
  for (const SequencePtr& other : sequence.held) {
    if (other->stage == Stage::kHeld) enqueue(other);
  }
  sequence.held.clear();
}

}  // namespace opsmith::engine
