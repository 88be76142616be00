#include "stack.hpp"

#include <algorithm>

namespace opsmith::inference {
namespace {

// Keeps every buffer on its own cache lines, and fit for vector loads.
int64_t padded(int64_t floats) {
  constexpr int64_t kAlignment = 32;
  return ceil_div(floats, kAlignment) * kAlignment;
}

int64_t widest_mlp(const Stack& stack) {
  int64_t widest = 0;
  for (const Block& block : stack.blocks) widest = std::max(widest, block.mlp.down.columns);
  return widest;
}

}  // namespace

WorkspaceLayout::WorkspaceLayout(const Stack& stack, int64_t tokens)
    : turns(padded((stack.layers() + 1) * tokens * stack.width())),
      qkv(turns + padded(tokens * stack.heads().size)),
      attended(qkv + padded(tokens * stack.heads().qkv_width())),
      inner(attended + padded(tokens * stack.heads().width())),
      backend(inner + padded(tokens * widest_mlp(stack))) {}

int64_t most_visible(const Stack& stack, const Step& step) {
  const int64_t keys = step.history.past + step.queries;
  int64_t most = 0;
  for (const Block& block : stack.blocks) {
    const int64_t window = step.history.mask.causal() ? block.attention.scoring.window : 0;
    most = std::max(most, window > 0 ? std::min(window, keys) : keys);
  }
  return most;
}

float* turns_of(const Stack& stack, const Step& step) {
  return step.rotary.positions == nullptr ? nullptr : step.workspace + WorkspaceLayout(stack, step.tokens()).turns;
}

float* residual_of(const Stack& stack, const Step& step, int64_t layer) {
  return step.workspace + layer * step.tokens() * stack.width();
}

std::vector<BlockJob> block_jobs(const Stack& stack, const Step& step) {
  const int64_t tokens = step.tokens();
  const WorkspaceLayout layout(stack, tokens);
  const float* turns = turns_of(stack, step);
  float* qkv = step.workspace + layout.qkv;
  float* attended = step.workspace + layout.attended;
  float* inner = step.workspace + layout.inner;

  constexpr Activation kPlain = Activation::kIdentity;
  std::vector<BlockJob> jobs;
  for (int64_t layer = 0; layer < stack.layers(); ++layer) {
    const auto& [attention, mlp] = stack.blocks[static_cast<size_t>(layer)];
    float* before = residual_of(stack, step, layer);
    float* after = residual_of(stack, step, layer + 1);
    jobs.emplace_back(Projection{attention.qkv, attention.norm, before, tokens, kPlain, nullptr, {qkv}});
    jobs.emplace_back(
        Attention{qkv, attended, turns, layer, step.sequences, step.queries, attention.heads, attention.scoring});
    jobs.emplace_back(Projection{Matrices::only(attention.output), {}, attended, tokens, kPlain, before, {after}});
    jobs.emplace_back(Projection{mlp.up, mlp.norm, after, tokens, mlp.activation, nullptr, {inner}});
    jobs.emplace_back(Projection{Matrices::only(mlp.down), {}, inner, tokens, kPlain, after, {after}});
  }
  for (BlockJob& job : jobs) {
    if (auto* projection = std::get_if<Projection>(&job))
      projection->may_round_inputs = is_as_precise(projection->matrices.parts[0], step.x.type);
  }
  return jobs;
}

Normalization final_job(const Stack& stack, const Step& step) {
  return {stack.final_norm, residual_of(stack, step, stack.layers()), {}, step.tokens(), step.out};
}

}  // namespace opsmith::inference
