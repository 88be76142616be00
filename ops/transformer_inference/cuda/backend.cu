// Puts jobs on the caller's stream. The blocks of a one-token step are replayed as a graph.
#include <algorithm>
#include <mutex>
#include <vector>

#include "backend.hpp"
#include "cuda/kernels.cuh"

namespace opsmith::inference {
namespace {

constexpr int64_t kHistoryFloats = 32;
static_assert(sizeof(History) <= kHistoryFloats * sizeof(float));

void launch_product(const Launcher& launcher, const Product& job) {
  if (suits_tensor_cores(launcher, job)) return launch_tensor_core_product(launcher, job);
  launch_plain_product(launcher, job);
}

AttentionState attention_state(const Stack& stack, const Step& step) {
  float* start = step.workspace + WorkspaceLayout(stack, step.tokens()).backend;
  return {reinterpret_cast<History*>(start), reinterpret_cast<uint32_t*>(start + kHistoryFloats),
          start + kHistoryFloats + step.tokens() * stack.heads()};
}

void launch_blocks(Launcher launcher, const Stack& stack, const Step& step, const AttentionPlan& plan) {
  const AttentionState state = attention_state(stack, step);
  for (const BlockJob& job : block_jobs(stack, step)) {
    if (const auto* product = std::get_if<Product>(&job)) {
      launch_product(launcher, *product);
    } else {
      launch_attention(launcher, std::get<Attention>(job), plan, state);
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
  void run(const Context& context, const Stack& stack, const Step& step) override {
    const Launcher launcher(context);
    const AttentionPlan plan = plan_attention(launcher, step.history, step.tokens(), stack.heads(), stack.head_size());
    const int64_t count = step.tokens() * stack.width();
    float* residuals = residual_of(stack, step, 0);

    // Threads that share a stream may share a workspace too, so their steps must not interleave.
    const std::lock_guard lock(mutex_);
    launch_step_start(launcher, step.x, residuals, count, step.history, attention_state(stack, step),
                      step.tokens() * stack.heads());
    // A step of several tokens seldom comes again in the same shape.
    if (step.queries > 1 || is_capturing(launcher.stream)) {
      launch_blocks(launcher, stack, step, plan);
    } else {
      check(cudaGraphLaunch(graph_for(launcher, stack, step, plan), launcher.stream), "replaying a step");
    }
    launch_normalization(launcher, final_job(stack, step));
    if (step.block_inputs) launch_conversion(launcher, residuals, step.block_inputs, stack.layers() * count);
  }

 private:
  static constexpr size_t kMostGraphs = 16;

  struct Graph {
    const float* workspace;
    int64_t sequences;
    AttentionPlan plan;
    ExecutableGraph executable;
  };

  cudaGraphExec_t graph_for(Launcher launcher, const Stack& stack, const Step& step, const AttentionPlan& plan) {
    const auto found = std::find_if(graphs_.begin(), graphs_.end(), [&](const Graph& graph) {
      return graph.workspace == step.workspace && graph.sequences == step.sequences && graph.plan == plan;
    });
    if (found != graphs_.end()) {
      std::rotate(found, found + 1, graphs_.end());
    } else {
      KernelChain chain;
      launcher.graph = &chain;
      launch_blocks(launcher, stack, step, plan);
      if (graphs_.size() == kMostGraphs) graphs_.erase(graphs_.begin());
      graphs_.push_back({step.workspace, step.sequences, plan, chain.instantiate()});
    }
    return graphs_.back().executable.get();
  }

  std::mutex mutex_;
  std::vector<Graph> graphs_;  // the most recently used last
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CudaStepper>(); }

int64_t backend_workspace(const Stack& stack, int64_t tokens) {
  const int64_t heads = tokens * stack.heads();
  return kHistoryFloats + heads + std::min(heads * kMostSplits, kMostSplitBlocks) * (stack.head_size() + 2);
}

void run(const Context& context, const Product& job) { launch_product(Launcher(context), job); }
void run(const Context& context, const Normalization& job) { launch_normalization(Launcher(context), job); }
void run(const Context& context, const Narrowing& job) { launch_narrowing(Launcher(context), job); }
void run(const Context& context, const Sampling& job) { launch_sampling(Launcher(context), job); }

}  // namespace opsmith::inference
