// Runs a GroupedProjection on whichever kernel suits it: the GEMV for a few slots an expert, the GEMM for many.
#include "cuda/moe/grouped.cuh"

#include <algorithm>

#include "backend.hpp"
#include "cuda/gemm/gemm.cuh"
#include "cuda/moe/moe.cuh"
#include "cuda/moe/tiling.hpp"
#include "cuda/moe/top_k.cuh"
#include "cuda/sm90/gemm/kernel.cuh"

namespace opsmith::inference {
namespace moe {
namespace {

// An input takes two lines unless it is rounded.
int group_slots(bool is_rounded) { return is_rounded ? kGroupLines : kGroupLines / 2; }

bool is_rounded(const GroupedProjection& job) { return job.may_round_inputs || job.x.type != Type::kFloat32; }

// Hopper's GEMM reads 16-bit weights at the memory's speed however few slots they have. Otherwise the GEMV is faster
// until many experts need a second group.
bool wants_gemm(const Launcher& launcher, const ExpertMatrices& matrices, int64_t slots, int64_t max_group,
                bool rounded) {
  if (rounded && max_group > gemv::kMaxUnroundedTokens && matrices.first.parts[0].bits() == 16 &&
      gemm::sm90::is_available(launcher))
    return true;
  return max_group > group_slots(rounded) && 4 * slots > int64_t{3} * matrices.experts * group_slots(rounded);
}

// The most that the GEMV takes. Offsets in its lines have 32 bits.
int64_t max_gemv_slots(const ExpertMatrices& matrices) {
  return std::min<int64_t>(matrices.experts * kGroupLines, (1 << 28) / matrices.first.columns());
}

// The job of a full group of the first expert.
Projection first_group(const GroupedProjection& job) {
  return {.matrices = job.matrices.first,
          .norm = job.norm,
          .x = job.x,
          .tokens = std::min<int64_t>(job.max_group, group_slots(is_rounded(job))),
          .activation = job.activation,
          .out = job.out,
          .may_round_inputs = job.may_round_inputs};
}

// One pattern of copies serves all the experts, so theirs must be aligned as the first one's are.
bool suits_gemv(const Launcher& launcher, const GroupedProjection& job) {
  const Linear& first = job.matrices.first.parts[0];
  const auto is_regular = [&](const ExpertStrides& apart) {
    return apart.weight % 16 == 0 && (apart.scales % 16 == 0 || first.groups() % 4 != 0);
  };
  // Only a prologue gathers rows, and 16-bit inputs have none.
  const bool lie_in_order = job.slot_tokens == nullptr && !job.norm.weight;
  return job.slots <= max_gemv_slots(job.matrices) && std::ranges::all_of(job.matrices.strides, is_regular) &&
         gemv::is_fast_for(first_group(job)) &&
         (job.x.type == Type::kFloat32 || (lie_in_order && gemv::takes_inputs(launcher, first, job.x.type)));
}

bool takes_gemv(const Launcher& launcher, const GroupedProjection& job) {
  return suits_gemv(launcher, job) && !wants_gemm(launcher, job.matrices, job.slots, job.max_group, is_rounded(job));
}

// Of one group, among about so many. It points to `group`.
gemv::Plan plan_of(const Launcher& launcher, const Projection& group, int groups, Type model_type) {
  gemv::Plan plan = gemv::plan(launcher, group, true, model_type);
  plan.shape.may_split = false;
  if (!plan.shape.converts_inputs) plan.shape.lines = kGroupLines;
  plan.tiling = tile(plan.shape, groups, launcher.gpu);
  return plan;
}

void launch_grouped_gemv(Launcher launcher, const GroupedProjection& job, float* room, Type model_type,
                         bool are_routes_settled = false) {
  const Groups groups{.ends = job.ends,
                      .experts = job.matrices.experts,
                      .slots = static_cast<int>(job.slots),
                      .input_rows = input_rows_of(job),
                      .strides = {job.matrices.strides[0], job.matrices.strides[1]},
                      .are_settled = are_routes_settled};
  const Projection group = first_group(job);
  const gemv::Plan plan = plan_of(launcher, group, std::min(groups.experts, groups.slots), model_type);
  gemv::Problem problem = gemv::problem_of(plan, launcher.gpu);
  if (plan.source == gemv::Source::kPrologueKernel) {
    gemv::launch_prologue(launcher, plan, job.slots, groups.input_rows, room, problem);
    launcher.may_overlap = true;
  }
  launch_gemv(launcher, problem, groups, max_groups(groups.experts, groups.slots, problem.tokens));
}

// Whether the weights may scale the inner values, and the residual is all that is added.
bool is_plain_token(const RoutedMlp& jobs) {
  const auto has_bias = [](const GroupedProjection& job) {
    return job.matrices.first.parts[0].bias || job.matrices.first.parts[1].bias;
  };
  const Routes& routes = jobs.routing.routes;
  return routes.tokens == 1 && routes.experts <= kFewExperts && jobs.sum.shared == nullptr && !has_bias(jobs.up) &&
         !has_bias(jobs.down);
}

// single_token.cu says how. Returns false if the down matrices cannot be cut into stages.
bool try_for_token(Launcher launcher, const RoutedMlp& jobs, Type model_type) {
  const GpuLimits& gpu = launcher.gpu;
  const int top_k = jobs.routing.routes.top_k;
  const auto inner = static_cast<int>(jobs.down.matrices.first.columns());
  Projection summed = first_group(jobs.down);
  summed.residual = jobs.sum.residual;
  summed.out = jobs.sum.out;
  gemv::Plan down_plan = gemv::plan(launcher, summed, false, model_type);
  down_plan.shape.columns = top_k * inner;
  down_plan.tiling = tile_side_by_side(down_plan.shape, inner, gpu);
  if (down_plan.tiling.slots == 0) return false;

  const Projection group = first_group(jobs.up);
  const gemv::Plan up_plan = plan_of(launcher, group, top_k, model_type);
  gemv::Problem up = gemv::problem_of(up_plan, gpu);
  up.upcoming =
      gemv::upcoming_of(summed.matrices, gemv::prefetch_bytes(gpu) / (2 * top_k), up.tiling.row_blocks, up.tiling);
  const ExpertStrides* up_strides = jobs.up.matrices.strides;
  TokenRoutes routes{jobs.routing, {up_strides[0], up_strides[1], jobs.down.matrices.strides[0]}};
  launch_for_token(launcher, up, routes);

  gemv::Problem down = gemv::problem_of(down_plan, gpu);
  down.prologue.columns = down_plan.shape.columns;
  // Whole stages need no zeros at the end.
  down.weight_copies.extent = down.scale_copies.extent = INT32_MAX;
  if (jobs.next != nullptr && gemv::is_fast_for(*jobs.next))
    down.upcoming =
        gemv::upcoming_of(jobs.next->matrices, gemv::prefetch_bytes(gpu), down.tiling.row_blocks, down.tiling);
  routes.is_down = true;
  routes.expert_stages = inner / down.tiling.stage_columns;
  launcher.may_overlap = true;
  launch_for_token(launcher, down, routes);
  return true;
}

}  // namespace

void launch_grouped(const Launcher& launcher, const GroupedProjection& job, float* room, Type model_type) {
  if (takes_gemv(launcher, job)) return launch_grouped_gemv(launcher, job, room, model_type);
  if (suits_grouped_gemm(job)) return launch_grouped_gemm(launcher, job, room, model_type);
  launch_fallback(launcher, job);
}

void launch_routed_mlp(Launcher launcher, const RoutedMlp& jobs, float* room, Type model_type) {
  const bool are_gemvs = takes_gemv(launcher, jobs.up) && takes_gemv(launcher, jobs.down);
  if (are_gemvs && is_plain_token(jobs) && try_for_token(launcher, jobs, model_type)) return;
  launch_routing(launcher, jobs.routing, room);
  launcher.may_overlap = true;
  launch_grouped(launcher, jobs.up, room, model_type);
  if (are_gemvs) {
    launch_grouped_gemv(launcher, jobs.down, room, model_type, true);
  } else {
    launch_grouped(launcher, jobs.down, room, model_type);
  }
  launch_weighted_sum(launcher, jobs.sum);
}

ExpertTypes output_types(const Launcher& launcher, const Experts& experts, int64_t tokens, Type model_type) {
  const Linear& down = experts.down.first.parts[0];
  if (tokens <= gemv::kMaxUnroundedTokens || !is_as_precise(experts.up.first.parts[0], model_type) ||
      !is_as_precise(down, model_type))
    return {};
  if (wants_gemm(launcher, experts.down, tokens * experts.top_k, tokens, true)) return {model_type, model_type};
  return {gemv::takes_inputs(launcher, down, model_type) ? model_type : Type::kFloat32};
}

}  // namespace moe

int64_t backend_workspace(const ExpertMatrices& matrices, int64_t /*x_rows*/, int64_t slots) {
  return std::max(gemv::prologue_workspace(matrices.first, std::min(slots, moe::max_gemv_slots(matrices))),
                  grouped_gemm_workspace(matrices, slots));
}

void run(const Context& context, const GroupedProjection& job, float* workspace) {
  moe::launch_grouped(Launcher(context), job, workspace, job.out.type);
}

}  // namespace opsmith::inference
