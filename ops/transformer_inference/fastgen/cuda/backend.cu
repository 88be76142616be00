#include <algorithm>

#include "common/online_softmax.cuh"
#include "cuda/attention/attention.cuh"
#include "cuda/kernels.cuh"
#include "cuda/projection.cuh"
#include "fastgen/backend.hpp"

namespace opsmith::inference::fastgen {
namespace {

constexpr int kThreads = 256;

// Blocks (row, 0), (row, 1), ... share a row's columns.
template <class Kind>
__global__ void __launch_bounds__(kThreads) run_elementwise(const __grid_constant__ Kind job, int columns) {
  for (int column = blockIdx.y * kThreads + threadIdx.x; column < columns; column += gridDim.y * kThreads)
    job(blockIdx.x, column);
}

template <class Kind>
void launch_elementwise(const Launcher& launcher, int64_t rows, int64_t columns, const Kind& job) {
  constexpr int64_t kBlocksEach = 16;
  const int64_t splits =
      std::min(ceil_div(kBlocksEach * launcher.gpu.multiprocessors, rows), ceil_div<int64_t>(columns, kThreads));
  launcher.launch(run_elementwise<Kind>, {dim3(static_cast<unsigned>(rows), static_cast<unsigned>(splits)), kThreads},
                  job, static_cast<int>(columns));
}

// Offsets in the workspace, in floats. The batches come first.
constexpr int64_t kArrivals = 128;
constexpr int64_t kRecords = kArrivals + kMaxSplitBlocks;
static_assert(Step::kMaxBatches * sizeof(Batch) <= kArrivals * sizeof(float));

// Fills RoPE's table and sets up the state. Its batch names no decodes, so that the decode kernel appends no key.
AttentionState start(const Launcher& launcher, const RopeTable& rope, const Batch& batch, float* workspace) {
  const AttentionState state{reinterpret_cast<Batch*>(workspace), reinterpret_cast<uint32_t*>(workspace + kArrivals),
                             workspace + kRecords};
  StepStart job;
  job.rope = rope;
  job.batches[0] = batch;
  job.batches[0].decodes = 0;
  job.batches_copy = state.batches;
  job.fill = {state.arrivals, kMaxSplitBlocks, 0};
  launch_step_start(launcher, job);
  return state;
}

// As for a model of one layer.
AttentionPlan plan_of(const Launcher& launcher, const Attention& job, const Batch& batch, Type type) {
  Stack stack;
  stack.blocks.emplace_back().attention.heads = job.heads;
  Step step;
  step.type = type;
  step.embedding.tokens = job.tokens;
  step.batches[0] = batch;
  return plan_attention(stack, step, launcher.gpu);
}

}  // namespace

void for_each_element(const Context& context, int64_t rows, int64_t columns, const Elementwise& job) {
  std::visit([&](const auto& kind) { launch_elementwise(Launcher(context), rows, columns, kind); }, job);
}

bool takes_inputs(const Context& context, const Linear& linear, int64_t tokens, Type type) {
  return narrow_type(Launcher(context), linear, tokens, type) == type;
}

int64_t attention_workspace(const Heads& heads) {
  return kRecords + split_record_floats(heads, kMaxSplitBlocks, kMaxMmaTeam);
}

void append_only(const Context& context, const RopeTable& rope, const Attention& job, const Batch& batch,
                 float* workspace) {
  const Launcher launcher(context);
  const AttentionState state = start(launcher, rope, batch, workspace);
  Step step;
  step.batches[0] = batch;
  if (!is_vectorised(step, job.heads)) return launch_unaligned_append(launcher, job, state);
  // The kernel scales the queries for flash attention, which this undoes.
  Attention unscaled = job;
  unscaled.scoring.scale = 1 / kLog2E;
  launch_kv_append(launcher, unscaled, batch, job.rope == nullptr ? std::nullopt : std::optional(Type::kFloat32));
}

void attend_only(const Context& context, const Rows& queries, const Attention& job, const Batch& batch, Floats out,
                 float* workspace) {
  const Launcher launcher(context);
  const AttentionPlan plan = plan_of(launcher, job, batch, queries.data.type);
  const int64_t width = job.heads.width();
  const int64_t single_tokens = plan.flash_sequences > 0 ? plan.decodes : job.tokens;
  Attention own = job;
  if (plan.is_vectorised && out.aligned_to(4)) own.out = out;

  launch_elementwise(launcher, job.tokens, width,
                     Queries{queries, job, single_tokens, job.scoring.scale * kLog2E, plan.flash_type});
  if (single_tokens > 0) {
    const AttentionState state = start(launcher, {}, batch, workspace);
    if (plan.is_vectorised) {
      launch_decode_attention(launcher, own, single_tokens, plan.decode, state);
    } else {
      launch_unaligned_attention(launcher, own, state);
    }
  }
  if (plan.flash_sequences > 0) launch_flash_attention(launcher, own, batch, plan.flash_type);
  if (own.out != out) launch_elementwise(launcher, job.tokens, width, Copy{{job.out, width}, {out, width}});
}

}  // namespace opsmith::inference::fastgen
