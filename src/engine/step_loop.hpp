// The engine for one thread at a time: schedules a step, launches it, and turns its picks into outputs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/kv_cache.hpp"
#include "engine/model.hpp"
#include "engine/options.hpp"
#include "engine/page_pool.hpp"
#include "engine/runner.hpp"
#include "engine/scheduler.hpp"

namespace opsmith::engine {

class StepLoop {
 public:
  // The options must have max_step_tokens, max_sequences, page_size and runs_ahead.
  StepLoop(const Model& model, runtime::Allocator& allocator, runtime::Stream stream, const EngineOptions& options);

  void add(std::span<const SequencePtr> samples) { scheduler_.add(samples); }
  void end(Sequence& sequence) { scheduler_.end(sequence); }

  // Launches a step and appends the outputs of one: the same, or if running ahead, the one before. A lack of memory or
  // an Error fails the step's sequences. Any other exception comes out with nothing launched.
  void turn(const runtime::Resources& resources, std::vector<Output>& outputs);

  // Its limit and its page's size never change.
  const KvCache& cache() const { return cache_; }
  void read_stats(Stats& stats) const;

 private:
  struct Failure {
    int32_t status;
    std::string message;
  };
  struct Launch {
    Step step;
    std::optional<Picks> picks{};  // none if it is empty or failed
    std::optional<Failure> failure{};
  };

  template <class Action>
  static std::optional<Failure> failure_of(Action action);

  Launch launch(const runtime::Resources& resources);
  void collect(const Launch& launch, std::vector<Output>& outputs);
  Output accept(Sequence& sequence, const Picks& picks, int64_t row);
  void fail(Sequence& sequence, const Failure& failure, std::vector<Output>& outputs);

  const Model& model_;
  const EngineOptions& options_;
  runtime::Stream stream_;
  KvCache cache_;
  PagePool pool_;
  Scheduler scheduler_;
  Runner runner_;  // after the cache, as it waits for the device when it goes
  std::optional<Launch> in_flight_;
  int64_t token_budget_;  // below max_step_tokens for a while after a step's buffers found no memory
  int64_t turns_ = 0;
  std::vector<int64_t> steps_;
  int64_t computed_tokens_ = 0;
};

}  // namespace opsmith::engine
