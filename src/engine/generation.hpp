// The loop of transformers' `generate`: one batch, whose rows each get a token in every step.
//
// After the prefill, a token takes `pick`, `collect` and `advance`. `advance` may come before `collect`, and then reads
// the tokens on the device, which so never waits for the host:
//
//   host     pick 1, advance | collect 1 | the caller's code | pick 2, advance | collect 2
//   device   prefill ........ | pick 1 | step ................................. | pick 2 | step ...
//
// A pick is never queued before the one before it is known, so the caller makes no random draw that is not needed.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/beam_search.hpp"
#include "engine/lockstep_batch.hpp"
#include "engine/picker.hpp"

namespace opsmith::engine {

// For one thread at a time. After an exception it may only be destroyed.
class Generation {
 public:
  // Throws CallError for a plan that does not fit the model. The memory is its own until it is destroyed.
  Generation(Model model, GenerationPlan plan, GenerationMemory& memory);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  // Comes first. Returns how many tokens of each row, and then of each negative one, the first `advance` takes.
  std::vector<int64_t> start(const runtime::Resources& resources);

  // Queues the step that makes the next logits, and with guidance the next scores.
  void advance(const States& states, const runtime::Resources& resources);

  // Queues the choice of tokens, by the plan's scores and noise as the work queued so far leaves them.
  void pick(const runtime::Resources& resources);

  // Waits for that. Throws CallError if a row had to draw from scores that are no distribution.
  void collect();

  // Finishes a row that has met a stopping criterion of the caller's.
  void stop(int64_t row);

  // As of the last `collect`.
  std::span<const int64_t> tokens() const { return tokens_; }
  std::span<const int32_t> parents() const { return parents_; }  // of beams: the row that each continues
  bool is_finished() const;                                      // whether or not max_tokens have been picked
  const std::optional<BeamSearch>& beams() const { return beams_; }
  const LockstepBatch& batch() const { return batch_; }

 private:
  OpCaller caller(const runtime::Resources& resources) const;
  void decode(const OpCaller& op, const States& states);
  void collect_tokens();
  void collect_beams();

  Model model_;
  GenerationPlan plan_;
  GenerationMemory& memory_;
  LockstepBatch batch_;
  Picker picker_;
  std::optional<BeamSearch> beams_;

  std::vector<int64_t> computed_rows_;  // of the last step, without the negative ones
  std::vector<int64_t> picked_rows_;    // of the last pick
  int64_t picks_ = 0;
  int64_t collected_ = 0;
  std::vector<int64_t> tokens_;
  std::vector<int32_t> parents_;
  std::vector<std::vector<int32_t>> penalized_;
  std::vector<int64_t> spared_;
  std::vector<bool> finished_;
};

}  // namespace opsmith::engine
