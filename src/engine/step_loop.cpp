#include "engine/step_loop.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

// How often a token budget that was cut for lack of memory is tried in full again.
constexpr int64_t kTurnsBetweenRetries = 256;

Finish finish_after(int32_t token, const Sequence& sequence, const Model& model) {
  const SamplingParams& params = sequence.request->params;
  const auto is_in = [&](const std::vector<int32_t>& list) { return std::ranges::find(list, token) != list.end(); };
  if ((!params.ignore_eos && is_in(model.eos_tokens)) || is_in(params.stop_token_ids)) return Finish::kStop;
  return sequence.known() == sequence.max_length ? Finish::kLength : Finish::kNone;
}

Output blank_output(const Sequence& sequence) {
  return {.request = sequence.id, .sample = sequence.sample, .cached_tokens = sequence.cached_tokens.value_or(0)};
}

}  // namespace

StepLoop::StepLoop(const Model& model, runtime::Allocator& allocator, runtime::Stream stream,
                   const EngineOptions& options)
    : model_(model),
      options_(options),
      stream_(std::move(stream)),
      cache_(model, allocator, stream_, options),
      pool_(*options.page_size, cache_.page_limit(), [this](int64_t pages) { return cache_.grow(pages); }),
      scheduler_(pool_, {*options.max_sequences, model.window, model.restart_length()}),
      runner_(model, allocator, stream_),
      token_budget_(*options.max_step_tokens) {}

template <class Action>
std::optional<StepLoop::Failure> StepLoop::failure_of(Action action) {
  try {
    action();
    return std::nullopt;
  } catch (const runtime::CallError& error) {
    return Failure{error.status(), error.what()};
  } catch (const Error& error) {
    return Failure{OPSMITH_FAILED, error.what()};
  } catch (const std::bad_alloc&) {
    return Failure{OPSMITH_OUT_OF_MEMORY, "out of memory"};
  }
}

void StepLoop::turn(const runtime::Resources& resources, std::vector<Output>& outputs) {
  if (scheduler_.running() == 0 || ++turns_ % kTurnsBetweenRetries == 0) token_budget_ = *options_.max_step_tokens;
  Launch next = launch(resources);
  // First, so that a sample's tokens come before its failure.
  if (const std::optional<Launch> earlier = std::exchange(in_flight_, std::nullopt)) collect(*earlier, outputs);

  for (const SequencePtr& sequence : next.step.out_of_pages) {
    const std::string reason = cache_.pages() < cache_.page_limit() ? cache_.failure() : "that is its limit";
    const std::string size = std::to_string(cache_.pages() * cache_.page_bytes());
    fail(*sequence, {OPSMITH_OUT_OF_MEMORY, "the KV cache cannot grow beyond " + size + " bytes: " + reason}, outputs);
  }
  if (next.failure) {
    for (const Chunk& chunk : next.step.chunks) fail(*chunk.sequence, *next.failure, outputs);
  }
  if (!next.picks) return;
  if (*options_.runs_ahead) {
    in_flight_ = std::move(next);
  } else {
    collect(next, outputs);
  }
}

StepLoop::Launch StepLoop::launch(const runtime::Resources& resources) {
  while (true) {
    Launch next{scheduler_.schedule(token_budget_)};
    const Step& step = next.step;
    if (step.chunks.empty()) return next;
    const Picks* previous = in_flight_ ? &*in_flight_->picks : nullptr;
    next.failure = failure_of([&] { next.picks = runner_.launch(step, cache_, previous, resources); });
    if (!next.failure) {
      scheduler_.launched(step);
      computed_tokens_ += step.tokens;
      return next;
    }
    // A smaller step needs smaller buffers.
    const int64_t tokens = std::min(token_budget_, step.tokens);
    if (next.failure->status != OPSMITH_OUT_OF_MEMORY || tokens <= 1) return next;
    token_budget_ = tokens / 2;
  }
}

void StepLoop::collect(const Launch& launch, std::vector<Output>& outputs) {
  const Picks& picks = *launch.picks;
  if (const std::optional<Failure> failure = failure_of([&] { picks.wait(); })) {
    for (const Chunk& chunk : launch.step.chunks) fail(*chunk.sequence, *failure, outputs);
    return;
  }
  if (std::ssize(steps_) <= picks.path()) steps_.resize(picks.path() + 1);
  ++steps_[picks.path()];

  int64_t rows = 0;
  for (const Chunk& chunk : launch.step.chunks) {
    if (!chunk.samples) continue;
    const int64_t row = rows++;
    Sequence& sequence = *chunk.sequence;
    if (sequence.stage == Sequence::Stage::kEnded) continue;  // while the step ran
    if (sequence.dropped > 0) {
      --sequence.dropped;
    } else if (picks.is_valid(row)) {
      outputs.push_back(accept(sequence, picks, row));
    } else if (sequence.root) {
      // The fault may be another request's. Flash attention multiplies a hidden value by 0, so one that is not finite
      // also spoils the tokens before it in its tile, whose pages are shared.
      sequence.dropped = sequence.pending - 1;
      scheduler_.restart_unshared(chunk.sequence);
    } else {
      const std::string message = "the scores for new token " + std::to_string(sequence.generated.size() + 1) +
                                  " are not finite, or allow no token; check the weights, or use a wider dtype";
      fail(sequence, {OPSMITH_FAILED, message}, outputs);
    }
  }
}

Output StepLoop::accept(Sequence& sequence, const Picks& picks, int64_t row) {
  const int32_t token = picks.token(row);
  scheduler_.accept(sequence, token);
  Output output = blank_output(sequence);
  output.token = token;
  output.finish = finish_after(token, sequence, model_);
  if (const auto count = sequence.request->params.logprobs) output.logprobs = picks.logprobs(row, *count);
  if (output.finish != Finish::kNone) scheduler_.end(sequence);
  return output;
}

void StepLoop::fail(Sequence& sequence, const Failure& failure, std::vector<Output>& outputs) {
  if (sequence.stage == Sequence::Stage::kEnded) return;
  Output& output = outputs.emplace_back(blank_output(sequence));
  output.finish = Finish::kFailed;
  output.error = failure.message;
  output.status = failure.status;
  scheduler_.end(sequence);
}

void StepLoop::read_stats(Stats& stats) const {
  stats.pages_in_use = pool_.in_use();
  stats.pages_cached = pool_.cached();
  stats.pages_allocated = cache_.pages();
  stats.page_limit = cache_.page_limit();
  stats.page_bytes = cache_.page_bytes();
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.steps = steps_;
  stats.preemptions = scheduler_.preemptions();
  stats.computed_tokens = computed_tokens_;
  stats.prefix_hit_tokens = scheduler_.prefix_hit_tokens();
}

}  // namespace opsmith::engine
