// The block stack, and one step through it as a list of jobs. Both back ends run the same list, which CUDA's
// persistent kernel restates as its phases.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "jobs.hpp"

namespace opsmith::inference {

// Every block has the same width and heads, and there is at least one.
struct Stack {
  std::vector<Block> blocks;
  Norm final_norm;

  int64_t layers() const { return static_cast<int64_t>(blocks.size()); }
  int64_t width() const { return final_norm.width; }
  const Heads& heads() const { return blocks.front().attention.heads; }
};

// Offsets into a step's workspace, in floats. It starts with each block's input, then the last one's output.
struct WorkspaceLayout {
  WorkspaceLayout(const Stack& stack, int64_t tokens);

  int64_t turns;
  int64_t qkv;
  int64_t attended;
  int64_t inner;
  int64_t backend;  // for the back end's own use, to the end
};

struct Step {
  Floats x;  // [sequences, queries, width], as is out
  Floats out;
  Floats block_inputs;  // optional; [layers, sequences, queries, width]
  int64_t sequences = 0;
  int64_t queries = 0;
  History history;
  Rotary rotary;
  float* workspace = nullptr;

  int64_t tokens() const { return sequences * queries; }
};

using BlockJob = std::variant<Projection, Attention>;

// Takes the first residual in the workspace to the last. The jobs depend only on the step's sizes, its workspace,
// the type of x and whether it is rotary.
std::vector<BlockJob> block_jobs(const Stack& stack, const Step& step);

// Takes the last residual to the step's output.
Normalization final_job(const Stack& stack, const Step& step);

// The most keys that a query of the step sees in any layer.
int64_t most_visible(const Stack& stack, const Step& step);

// Where the back end puts the step's turns before the jobs run. Null without rotary positions.
float* turns_of(const Stack& stack, const Step& step);

// The input of block `layer`. The residuals lie one after another.
float* residual_of(const Stack& stack, const Step& step, int64_t layer);

}  // namespace opsmith::inference
