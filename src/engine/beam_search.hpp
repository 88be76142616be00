// The books of transformers' beam search. The op's `extend_beams` chooses the beams that go on; this keeps the finished
// hypotheses, and says when no beam can beat them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/generation_plan.hpp"

namespace opsmith::engine {

struct Hypothesis {
  double score = 0;
  std::vector<int64_t> tokens{};  // the new ones, padded to the longest of those returned
  std::vector<int64_t> rows{};    // that each came from; not padded
};

class BeamSearch {
 public:
  BeamSearch(const GenerationPlan& plan, int64_t vocabulary);

  // How many continuations of a group are looked at: enough for its beams even if all stop tokens are among them.
  static int64_t candidates_for(const GenerationPlan& plan);

  // The sum of each row's logprobs.
  std::span<const float> scores() const { return scores_; }

  // Takes the results of `extend_beams`.
  void extend(std::span<const int32_t> candidates, std::span<const float> totals, std::span<const int32_t> survivors);

  bool is_done() const;
  bool has_finished(int64_t group) const { return !groups_[group].finished.empty(); }  // any hypothesis

  // Once it is done: the best of each group, in order.
  std::vector<Hypothesis> best() const;

 private:
  // A token after a row of the step before.
  struct Link {
    int32_t parent = 0;
    int32_t token = 0;
  };
  struct Finished {
    double score = 0;
    int64_t length = 0;
    Link last;
  };
  struct Group {
    std::vector<Finished> finished;  // the best first
    bool is_done = false;
  };

  void finish(Group& group, float total, Link last) const;
  bool cannot_improve(const Group& group, float best_total) const;
  bool is_stop(int64_t token) const;
  double per_length(float total, int64_t length) const;
  int64_t length() const { return std::ssize(steps_); }

  const GenerationPlan& plan_;
  const BeamOptions& options_;
  int64_t vocabulary_;
  std::vector<float> scores_;
  std::vector<Group> groups_;
  std::vector<std::vector<Link>> steps_;
};

}  // namespace opsmith::engine
