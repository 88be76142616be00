// Describes a loaded checkpoint to the op, part by part.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/op_call.hpp"
#include "engine/weights.hpp"
#include "model/checkpoint.hpp"

namespace opsmith::engine {

class Describer {
 public:
  using Handle = const runtime::OwnedHandle*;

  // Of the weights for one tensor, the last counts. Every handle that is made goes into `handles`.
  Describer(const OpCaller& op, const model::Checkpoint& checkpoint, const std::vector<Weight>& weights,
            std::deque<runtime::OwnedHandle>& handles);

  // `local_frequencies` lie on the device, if the config has a local RoPE.
  Handle language_model(const std::optional<TensorView>& local_frequencies);

  // A stack of one block, which takes the residual stream and the step's RoPE as they are.
  Handle block(size_t layer);

  Handle matrix(const model::Part& part);

  // The matrices before the activation of these neighbouring experts.
  OpCaller::Handles up_of(std::span<const model::MlpParts> experts);

 private:
  template <class... Arguments>
  Handle make(std::string_view function, const Arguments&... arguments) {
    return &handles_.emplace_back(op_.make(function, arguments...));
  }

  OpCaller::Handles each(Handle (Describer::*describe)(const model::Part&), const std::vector<model::Part>& parts);
  std::optional<TensorView> vector(const model::StoredTensor* tensor) const;
  Handle norm(const model::Part& part);
  Handle stacked(const model::Part& first, int64_t experts);
  OpCaller::Handles up_of(const model::MlpParts& mlp);
  Handle attention_layer(size_t layer);
  Handle mlp_layer(const model::BlockParts& parts);
  Handle expert_layer(const model::BlockParts& parts);
  Handle stack(size_t first, size_t end);

  OpCaller op_;
  const model::Checkpoint& checkpoint_;
  const model::Config& config_;
  std::deque<runtime::OwnedHandle>& handles_;
  std::map<const model::StoredTensor*, const Weight*> weights_;
};

}  // namespace opsmith::engine
