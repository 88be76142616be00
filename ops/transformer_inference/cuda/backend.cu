// Puts a step's jobs on the caller's stream, in three parts:
//
//   the start    one kernel: the embedding, RoPE's table, and a copy of the batches in the workspace
//   the blocks   a kernel or a few for each job. Decodes alone replay a graph, and a few of them are one kernel
//   the end      the final norm, the head and sampling. They are in no graph, so their tensors may move freely
#include <algorithm>
#include <mutex>
#include <span>
#include <utility>

#include "backend.hpp"
#include "cuda/attention/attention.cuh"
#include "cuda/graph_cache.cuh"
#include "cuda/kernels.cuh"
#include "cuda/moe/moe.cuh"
#include "cuda/projection.cuh"
#include "cuda/resident/step.cuh"

namespace opsmith::inference {
namespace {

// Offsets from WorkspaceLayout::backend, in floats. The batches come first.
struct OwnLayout {
  static constexpr int64_t kArrivals = 128;
  static constexpr int64_t kRecords = kArrivals + kMaxSplitBlocks;
  static_assert(Step::kMaxBatches * sizeof(Batch) <= kArrivals * sizeof(float));

  // The projections' room, which reaches to the end.
  static int64_t room(const Stack& stack) {
    return kRecords + split_record_floats(stack.heads(), kMaxSplitBlocks, kMaxMmaTeam);
  }
};

template <class... Kinds>
bool is_one_of(const Job& job) {
  return (std::holds_alternative<Kinds>(job) || ...);
}

// None if experts come first, since their kernels write the projections' room.
const Projection* first_projection(std::span<const Job> jobs) {
  const auto found = std::ranges::find_if(jobs, is_one_of<Projection, Routing>);
  return found == jobs.end() ? nullptr : std::get_if<Projection>(&*found);
}

// Launches one step's jobs with the general kernels.
class JobLauncher : public StepTypes {
 public:
  JobLauncher(const Launcher& launcher, const Stack& stack, const Step& step)
      : launcher_(launcher),
        step_(step),
        plan_(plan_attention(stack, step, launcher.gpu)),
        own_(step.workspace + WorkspaceLayout(stack, step.tokens()).backend),
        room_(own_ + OwnLayout::room(stack)) {}

  const AttentionPlan& plan() const { return plan_; }
  AttentionState state() const {
    return {reinterpret_cast<Batch*>(own_), reinterpret_cast<uint32_t*>(own_ + OwnLayout::kArrivals),
            own_ + OwnLayout::kRecords};
  }

  Type input_of(const Linear& linear, int64_t tokens) const override {
    return plan_.is_vectorised ? narrow_type(launcher_, linear, tokens, step_.type) : Type::kFloat32;
  }

  ExpertTypes outputs_of(const Experts& experts, int64_t tokens) const override {
    return moe::output_types(launcher_, experts, tokens, step_.type);
  }

  void launch_all(Launcher launcher, std::span<const Job> jobs) const {
    const Projection* before = nullptr;
    for (; !jobs.empty(); jobs = jobs.subspan(1)) {
      std::visit(
          [&]<class Kind>(const Kind& job) {
            if constexpr (std::is_same_v<Kind, Projection>) {
              launch_projection(launcher, job, room_,
                                {step_.type, std::exchange(before, &job), first_projection(jobs.subspan(1))});
            } else if constexpr (std::is_same_v<Kind, Routing>) {
              // It takes the layer's other jobs with it.
              const moe::RoutedMlp mlp{job, std::get<GroupedProjection>(jobs[1]), std::get<GroupedProjection>(jobs[2]),
                                       std::get<WeightedSum>(jobs[3]), first_projection(jobs.subspan(4))};
              moe::launch_routed_mlp(launcher, mlp, room_, step_.type);
              before = nullptr;
            } else if constexpr (!std::is_same_v<Kind, GroupedProjection> && !std::is_same_v<Kind, WeightedSum>) {
              launch(launcher, job);
            }
          },
          jobs.front());
      // PDL: the first kernel waits for everything before it, so the others find weights, batches and past keys
      // settled.
      launcher.may_overlap = true;
    }
  }

 private:
  void launch(const Launcher& launcher, const Embedding& job) const {
    StepStart alone;
    alone.embedding = job;
    launch_step_start(launcher, alone);
  }
  void launch(const Launcher& launcher, const RopeTable& job) const {
    StepStart alone;
    alone.rope = job;
    launch_step_start(launcher, alone);
  }
  void launch(const Launcher& launcher, const Normalization& job) const { launch_normalization(launcher, job); }
  void launch(const Launcher& launcher, const NormedResidual& job) const { launch_normed_residual(launcher, job); }
  void launch(const Launcher& launcher, const SoftCap& job) const { launch_soft_cap(launcher, job); }
  void launch(const Launcher& launcher, const ColumnGather& job) const { launch_column_gather(launcher, job); }
  void launch(const Launcher& launcher, const Conversion& job) const { launch_conversion(launcher, job); }
  void launch(const Launcher& launcher, const RowGather& job) const { launch_row_gather(launcher, job); }
  void launch(const Launcher& launcher, const Sampling& job) const { launch_sampling(launcher, job); }

  void launch(const Launcher& launcher, const Attention& job) const {
    launch_attention(launcher, job, step_.batches[job.batch], plan_, state());
  }

  const Launcher& launcher_;
  const Step& step_;
  AttentionPlan plan_;
  float* own_;
  float* room_;
};

// Moves the jobs that the start kernel does from the front of `jobs` into it.
StepStart take_start(std::span<const Job>& jobs, const Step& step, const AttentionState& state) {
  StepStart start;
  const auto take = [&]<class Kind>(Kind& into) {
    if (!is_one_of<Kind>(jobs.front())) return;
    into = std::get<Kind>(jobs.front());
    jobs = jobs.subspan(1);
  };
  take(start.embedding);
  take(start.rope);
  take(start.local_rope);
  std::ranges::copy(step.batches, start.batches);
  start.batches_copy = state.batches;
  start.fill = {state.arrivals, kMaxSplitBlocks, 0};
  return start;
}

// All that the launches of a decoding step's blocks depend on, beside the stack.
struct GraphKey {
  const float* workspace;
  size_t jobs;
  Type type;
  bool has_rope;
  int32_t batch_count;
  AttentionPlan plan;

  bool operator==(const GraphKey&) const = default;
};

class CudaStepper : public Stepper {
 public:
  StepPath run(const Context& context, const Stack& stack, const Step& step) override {
    const Launcher launcher(context);
    const JobLauncher general(launcher, stack, step);
    const std::vector<Job> list = jobs_of(stack, step, general);
    std::span<const Job> jobs = list;
    const StepStart start = take_start(jobs, step, general.state());
    const std::span<const Job> blocks(
        jobs.begin(),
        std::ranges::find_if_not(
            jobs,
            is_one_of<Projection, Attention, ColumnGather, NormedResidual, Routing, GroupedProjection, WeightedSum>));
    const auto launch_blocks = [&](const Launcher& into) { general.launch_all(into, blocks); };

    // Threads that share a stream may share a workspace too, so their steps must not interleave.
    const std::lock_guard lock(mutex_);
    const bool is_persistent = resident_.try_run(launcher, stack, step, start, blocks, general.state().records);
    if (!is_persistent) {
      launch_step_start(launcher, start);
      // A step with prompts seldom comes again in the same shape.
      if (general.plan().decodes < step.tokens()) {
        general.launch_all(launcher, jobs);
        return StepPath::kGeneral;
      }
      const bool has_rope = start.rope.out != nullptr;
      graphs_.run(launcher, {step.workspace, blocks.size(), step.type, has_rope, step.batch_count, general.plan()},
                  launch_blocks);
    }
    general.launch_all(launcher, jobs.subspan(blocks.size()));
    return is_persistent ? StepPath::kPersistent : StepPath::kGeneral;
  }

 private:
  std::mutex mutex_;
  GraphCache<GraphKey> graphs_;
  resident::ResidentStep resident_;
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CudaStepper>(); }

int architecture_of(const Context& context) { return Launcher(context).gpu.architecture; }

int64_t backend_workspace(const Stack& stack, int64_t tokens, int64_t rows) {
  const auto room_for = [](const Matrices& matrices, int64_t count) {
    const int64_t slice = std::min(count, kMaxProjectionTokens);
    int64_t floats = projection_workspace(matrices, slice);
    // Those that are not alike run one by one.
    for (int index = 0; !matrices.are_alike() && index < matrices.count; ++index)
      floats = std::max(floats, projection_workspace(Matrices::only(matrices.parts[index]), slice));
    return floats;
  };
  int64_t room = rows > 0 ? room_for(Matrices::only(stack.head), rows) : 0;
  for (const Block& block : stack.blocks) {
    for_projections(block, [&](const Matrices& matrices) { room = std::max(room, room_for(matrices, tokens)); });
    if (!block.mlp.has_experts()) continue;
    const Experts& experts = block.mlp.experts;
    const int64_t slice = slice_tokens(experts, tokens);
    const int64_t slots = slice * experts.top_k;
    room = std::max({room, routing_workspace(slice, experts.up.experts, experts.top_k),
                     backend_workspace(experts.up, slice, slots), backend_workspace(experts.down, slots, slots)});
  }
  return std::max(OwnLayout::room(stack) + room,
                  OwnLayout::kRecords + resident::ResidentStep::exchange_floats(stack, tokens));
}

// They lie in device memory, and reading them would wait for the stream.
void check_indices(const Stack& /*stack*/, const Step& /*step*/, int64_t /*pages*/, int64_t /*previous_tokens*/) {}

void store_offsets(const Context& context, std::span<const int64_t> offsets, int64_t* table) {
  for (size_t index = 0; index < offsets.size(); ++index) {
    require(offsets[index] % 16 == 0, "on a GPU, matrices[", index,
            "] must lie a multiple of 16 bytes from matrices[0], but lies ", offsets[index], " from it");
  }
  auto* stream = static_cast<cudaStream_t>(context.stream());
  check(cudaMemcpyAsync(table, offsets.data(), offsets.size_bytes(), cudaMemcpyHostToDevice, stream),
        "copying the experts' offsets");
  check(cudaStreamSynchronize(stream), "copying the experts' offsets");
}

void run(const Context& context, const Normalization& job) { launch_normalization(Launcher(context), job); }
void run(const Context& context, const Sampling& job) { launch_sampling(Launcher(context), job); }

}  // namespace opsmith::inference
