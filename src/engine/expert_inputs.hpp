// What each expert of a layer sees of the calibration samples. The rows wait on the host, so that the device holds the
// Hessians of only one expert at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/hessian.hpp"
#include "engine/op_call.hpp"
#include "model/config.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace opsmith::engine {

class ExpertInputs {
 public:
  // No call gives the device more than `max_tokens` rows at once.
  ExpertInputs(const OpCaller& op, const model::Config& config, runtime::Allocator& allocator, runtime::Stream stream,
               int64_t max_tokens);

  // Gives each row of the normed stream, which lies on the device, to the experts that the router picks.
  void add(const TensorView& rows, const runtime::OwnedHandle* router);

  // Adds the expert's rows to `of_up`, and what its matrices `up` make of them to `of_down`.
  void accumulate(size_t expert, const OpCaller::Handles& up, Hessian& of_up, Hessian& of_down);

 private:
  TensorView workspace(int64_t floats);

  const OpCaller& op_;
  const model::Config& config_;
  runtime::Allocator& allocator_;
  runtime::Stream stream_;
  int64_t max_tokens_;
  std::vector<float> rows_;
  std::vector<std::vector<int64_t>> rows_of_experts_;
  runtime::Buffer logits_;
  runtime::Buffer end_;
  runtime::Buffer workspace_;
  int64_t workspace_size_ = -1;
};

}  // namespace opsmith::engine
