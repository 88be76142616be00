// Puts jobs on the caller's stream. A step of one query is replayed as a graph, unless the persistent kernel takes it.
#include <algorithm>
#include <mutex>
#include <vector>

#include "backend.hpp"
#include "cuda/kernels.cuh"
#include "cuda/persistent/step.cuh"
#include "cuda/projection.cuh"

namespace opsmith::inference {
namespace {

constexpr int64_t kHistoryFloats = 32;
static_assert(sizeof(History) <= kHistoryFloats * sizeof(float));

int64_t projection_floats(const Stack& stack, int64_t tokens) {
  int64_t most = 0;
  for (const auto& [attention, mlp] : stack.blocks) {
    for (const Matrices& matrices : {attention.qkv, Matrices::only(attention.output), mlp.up, Matrices::only(mlp.down)})
      most = std::max(most, projection_workspace(matrices, tokens));
  }
  return most;
}

// Offsets from WorkspaceLayout::backend, in floats. The history comes first.
struct OwnLayout {
  OwnLayout(const Stack& stack, int64_t tokens)
      : inputs(kHistoryFloats + ceil_div<int64_t>(tokens * stack.heads().queries, 4) * 4),
        records(inputs + projection_floats(stack, tokens)),
        end(records + split_record_floats(stack.heads(), tokens, kMaxSplitBlocks)) {}

  int64_t arrivals = kHistoryFloats;
  int64_t inputs;
  int64_t records;
  int64_t end;
};

float* own_workspace(const Stack& stack, const Step& step) {
  return step.workspace + WorkspaceLayout(stack, step.tokens()).backend;
}

AttentionState attention_state(const Stack& stack, const Step& step) {
  float* start = own_workspace(stack, step);
  const OwnLayout layout(stack, step.tokens());
  return {reinterpret_cast<History*>(start), reinterpret_cast<uint32_t*>(start + layout.arrivals),
          start + layout.records};
}

void launch_blocks(Launcher launcher, const Stack& stack, const Step& step, const AttentionPlan& plan) {
  const AttentionState state = attention_state(stack, step);
  float* inputs = own_workspace(stack, step) + OwnLayout(stack, step.tokens()).inputs;
  for (const BlockJob& job : block_jobs(stack, step)) {
    if (const auto* projection = std::get_if<Projection>(&job)) {
      launch_projection(launcher, *projection, inputs);
    } else {
      const auto& attention = std::get<Attention>(job);
      const Matrices& up = stack.blocks[static_cast<size_t>(attention.layer)].mlp.up;
      launch_attention(launcher, attention, plan, state, Upcoming(launcher, up, attention.heads, step));
    }
    // The first kernel waits for everything before it, so the others find weights, history and past keys settled.
    launcher.may_overlap = true;
  }
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

class CudaStepper : public Stepper {
 public:
  StepPath run(const Context& context, const Stack& stack, const Step& step) override {
    const Launcher launcher(context);
    const int64_t count = step.tokens() * stack.width();
    float* residuals = residual_of(stack, step, 0);
    const StepStart start{step.x,        residuals,          count,       step.rotary, turns_of(stack, step),
                          step.tokens(), stack.heads().size, step.history};

    // Threads that share a stream may share a workspace too, so their steps must not interleave.
    const std::lock_guard lock(mutex_);
    const bool is_persistent = persistent::try_step(launcher, stack, step, start);
    if (!is_persistent) run_blocks(launcher, stack, step, start);
    launch_normalization(launcher, final_job(stack, step));
    if (step.block_inputs) launch_conversion(launcher, residuals, step.block_inputs, stack.layers() * count);
    return is_persistent ? StepPath::kPersistent : StepPath::kGeneral;
  }

 private:
  static constexpr size_t kMaxGraphs = 16;

  void run_blocks(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start) {
    const AttentionPlan plan =
        plan_attention(step.history.cache, stack.heads(), step.tokens(), most_visible(stack, step),
                       std::min<int64_t>(2 * launcher.multiprocessors, kMaxSplitBlocks), {1, kMaxTogether, 2});
    const AttentionState state = attention_state(stack, step);
    start.history_copy = state.history;
    start.fills[0] = {state.arrivals, step.tokens() * stack.heads().queries, 0};
    launch_step_start(launcher, start);
    // A step of several tokens seldom comes again in the same shape.
    if (step.queries > 1 || is_capturing(launcher.stream)) return launch_blocks(launcher, stack, step, plan);
    check(cudaGraphLaunch(graph_for(launcher, stack, step, plan), launcher.stream), "replaying a step");
  }

  struct Graph {
    const float* workspace;
    int64_t sequences;
    Type type;
    bool rotary;
    AttentionPlan plan;
    ExecutableGraph executable;
  };

  cudaGraphExec_t graph_for(Launcher launcher, const Stack& stack, const Step& step, const AttentionPlan& plan) {
    const bool rotary = step.rotary.positions != nullptr;
    const auto found = std::find_if(graphs_.begin(), graphs_.end(), [&](const Graph& graph) {
      return graph.workspace == step.workspace && graph.sequences == step.sequences && graph.type == step.x.type &&
             graph.rotary == rotary && graph.plan == plan;
    });
    if (found != graphs_.end()) {
      std::rotate(found, found + 1, graphs_.end());
    } else {
      KernelChain chain;
      launcher.graph = &chain;
      launch_blocks(launcher, stack, step, plan);
      if (graphs_.size() == kMaxGraphs) graphs_.erase(graphs_.begin());
      graphs_.push_back({step.workspace, step.sequences, step.x.type, rotary, plan, chain.instantiate()});
    }
    return graphs_.back().executable.get();
  }

  std::mutex mutex_;
  std::vector<Graph> graphs_;  // the most recently used last
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CudaStepper>(); }

int64_t backend_workspace(const Stack& stack, int64_t tokens) {
  return std::max(OwnLayout(stack, tokens).end, persistent::workspace_floats(stack));
}

void run(const Context& context, const Projection& job) { launch_projection(Launcher(context), job, nullptr); }
void run(const Context& context, const Normalization& job) { launch_normalization(Launcher(context), job); }
void run(const Context& context, const Sampling& job) { launch_sampling(Launcher(context), job); }

}  // namespace opsmith::inference
