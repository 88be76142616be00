// Queues the op's choice of each row's next token, or of the next beams, and brings it to the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/generation_memory.hpp"
#include "engine/generation_plan.hpp"
#include "engine/model.hpp"
#include "engine/op_call.hpp"
#include "engine/step_inputs.hpp"

namespace opsmith::engine {

class Picker {
 public:
  Picker(const Model& model, const GenerationPlan& plan, GenerationMemory& memory)
      : model_(model), plan_(plan), memory_(memory) {}

  // For new token number `step` of `rows`, whose logits lie in that order. `penalized` has a list for every row of the
  // plan. The pick before must have been waited for.
  void launch(const OpCaller& op, int64_t step, std::span<const int64_t> rows,
              std::span<const std::vector<int32_t>> penalized, std::span<const float> beam_scores);
  void wait() const { done_.wait(); }

  // On the device: the tokens, or with 1 the beams' parents.
  TensorView line(int64_t index) const;

  // On the host, until the next launch. [3, rows]: the op's `picks`, or for beams its `survivors`.
  std::span<const int32_t> picks() const { return on_host<int32_t>(picks_); }
  std::span<const int32_t> candidates() const { return on_host<int32_t>(candidates_); }
  std::span<const float> totals() const { return on_host<float>(totals_); }

 private:
  template <class Element>
  std::span<const Element> on_host(const Region& region) const {
    return {region.in<Element>(memory_.picks.host.get()), static_cast<size_t>(region.rows * region.columns)};
  }

  int64_t place_results(int64_t rows);

  const Model& model_;
  const GenerationPlan& plan_;
  GenerationMemory& memory_;
  Region picks_, candidates_, totals_;
  GenerationMemory::Block scratch_, filtered_;
  runtime::Event done_;
};

}  // namespace opsmith::engine
