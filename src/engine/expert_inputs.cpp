#include "engine/expert_inputs.hpp"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

namespace opsmith::engine {

ExpertInputs::ExpertInputs(const OpCaller& op, const model::Config& config, runtime::Allocator& allocator,
                           runtime::Stream stream, int64_t max_tokens)
    : op_(op),
      config_(config),
      allocator_(allocator),
      stream_(std::move(stream)),
      max_tokens_(max_tokens),
      rows_of_experts_(config.experts.count),
      logits_(allocator.allocate(max_tokens * config.experts.count * sizeof(float))),
      end_(allocator.allocate(sizeof(int64_t))) {}

void ExpertInputs::add(const TensorView& rows, const runtime::OwnedHandle* router) {
  const int64_t tokens = rows.shape[0];
  const int64_t experts = config_.experts.count;
  op_.call("gemm", rows, router, OpCaller::view(logits_.get(), Type::kFloat32, {tokens, experts}),
           workspace(std::get<int64_t>(op_.call("gemm_workspace_size", router, tokens))));
  const int64_t first = std::ssize(rows_) / config_.width;
  std::vector<float> logits(tokens * experts);
  rows_.resize((first + tokens) * config_.width);
  stream_.copy(&rows_[first * config_.width], rows.data, tokens * config_.width * sizeof(float));
  stream_.copy(logits.data(), logits_.get(), logits.size() * sizeof(float));
  stream_.wait();

  for (int64_t token = 0; token < tokens; ++token) {
    const std::span<float> own = std::span(logits).subspan(token * experts, experts);
    for (int64_t pick = 0; pick < config_.experts.top_k; ++pick) {
      const auto best = std::ranges::max_element(own);
      rows_of_experts_[best - own.begin()].push_back(first + token);
      *best = -std::numeric_limits<float>::infinity();
    }
  }
}

void ExpertInputs::accumulate(size_t expert, const OpCaller::Handles& up, Hessian& of_up, Hessian& of_down) {
  const std::vector<int64_t>& own = rows_of_experts_[expert];
  for (int64_t first = 0; first < std::ssize(own); first += max_tokens_) {
    const int64_t tokens = std::min(max_tokens_, std::ssize(own) - first);
    std::vector<float> gathered(tokens * config_.width);
    for (int64_t token = 0; token < tokens; ++token) {
      std::copy_n(&rows_[own[first + token] * config_.width], config_.width, &gathered[token * config_.width]);
    }
    stream_.copy(of_up.inputs(tokens).data, gathered.data(), gathered.size() * sizeof(float));
    stream_.copy(end_.get(), &tokens, sizeof tokens);
    op_.call("grouped_gemm", of_up.inputs(tokens), OpCaller::Handles{}, up, config_.activation.c_str(), std::nullopt,
             OpCaller::view(end_.get(), Type::kInt64, {1}), of_down.inputs(tokens),
             workspace(std::get<int64_t>(op_.call("grouped_gemm_workspace_size", up, tokens, tokens))));
    of_up.accumulate(tokens);
    of_down.accumulate(tokens);
  }
}

TensorView ExpertInputs::workspace(int64_t floats) {
  if (floats > workspace_size_) {
    workspace_ = allocator_.allocate(floats * sizeof(float));
    workspace_size_ = floats;
  }
  return OpCaller::view(workspace_.get(), Type::kFloat32, {floats});
}

}  // namespace opsmith::engine
