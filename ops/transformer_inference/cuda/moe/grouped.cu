// Runs a GroupedProjection on whichever kernel suits it: the GEMV for a few slots an expert, the GEMM for many.
#include "cuda/moe/grouped.cuh"

#include <algorithm>

#include "backend.hpp"
#include "cuda/gemm/gemm.cuh"
#include "cuda/moe/moe.cuh"
#include "cuda/moe/tiling.hpp"
#include "cuda/moe/top_k.cuh"

namespace opsmith::inference {
namespace moe {
namespace {

// An input takes two lines unless it is rounded.
int group_slots(bool is_rounded) { return is_rounded ? kGroupLines : kGroupLines / 2; }

bool is_rounded(const GroupedProjection& job) { return job.may_round_inputs || job.x.type != Type::kFloat32; }

// With more, too many experts would need a second group.
bool has_few_slots(int64_t slots, int experts, bool rounded) { return 4 * slots <= 3 * experts * group_slots(rounded); }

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
  return job.slots <= max_gemv_slots(job.matrices) && std::ranges::all_of(job.matrices.strides, is_regular) &&
         gemv::is_fast_for(first_group(job)) &&
         (job.x.type == Type::kFloat32 || (!job.norm.weight && gemv::takes_inputs(launcher, first, job.x.type)));
}

bool takes_gemv(const Launcher& launcher, const GroupedProjection& job) {
  return suits_gemv(launcher, job) && (job.max_group <= group_slots(is_rounded(job)) ||
                                       has_few_slots(job.slots, job.matrices.experts, is_rounded(job)));
}

// A grouped GEMV's launch, which can still be told of the jobs around it.
class GroupedGemv {
 public:
  GroupedGemv(const Launcher& launcher, const GroupedProjection& job, Type model_type)
      : gpu_(launcher.gpu), group_(first_group(job)), plan_(gemv::plan(launcher, group_, true, model_type)) {
    groups_ = {.ends = job.ends,
               .experts = job.matrices.experts,
               .slots = static_cast<int>(job.slots),
               .input_rows = input_rows_of(job),
               .strides = {job.matrices.strides[0], job.matrices.strides[1]}};
    plan_.shape.may_split = false;
    if (!plan_.shape.converts_inputs) plan_.shape.lines = kGroupLines;
    plan_.tiling = tile(plan_.shape, chosen(), gpu_);
    problem_ = gemv::problem_of(plan_, gpu_);
  }
  GroupedGemv(const GroupedGemv&) = delete;
  GroupedGemv& operator=(const GroupedGemv&) = delete;

  bool can_route(const Routing& job) const {
    return plan_.shape.converts_inputs && job.routes.tokens == 1 && job.routes.experts <= kFewExperts;
  }
  void route(const Routing& job) { groups_.routing = job; }

  // The kernel before it is a grouped GEMV of the same routes.
  void follow() { groups_.are_settled = true; }

  void prefetch(const ExpertMatrices& next) {
    if (!is_one_wave()) return;
    problem_.upcoming =
        gemv::upcoming_of(next.first, gemv::prefetch_bytes(gpu_) / chosen(), plan_.tiling.row_blocks, plan_.tiling);
    groups_.prefetches_experts = true;
    groups_.upcoming_strides = next.strides[0];
  }

  void prefetch(const Projection& next) {
    if (!is_one_wave() || !gemv::is_fast_for(next)) return;
    problem_.upcoming =
        gemv::upcoming_of(next.matrices, gemv::prefetch_bytes(gpu_), chosen() * plan_.tiling.row_blocks, plan_.tiling);
  }

  void launch(Launcher launcher, float* room) {
    if (plan_.source == gemv::Source::kPrologueKernel) {
      gemv::launch_prologue(launcher, plan_, groups_.slots, groups_.input_rows, room, problem_);
      launcher.may_overlap = true;
    }
    launch_gemv(launcher, problem_, groups_, max_groups(groups_.experts, groups_.slots, problem_.tokens));
  }

 private:
  // The most experts that can have a slot.
  int chosen() const { return std::min(groups_.experts, groups_.slots); }

  // With more waves, the memory has work until the end anyway, and what the first blocks prefetch would be evicted.
  bool is_one_wave() const {
    const gemv::Tiling& tiling = plan_.tiling;
    return chosen() * tiling.row_blocks <=
           gpu_.multiprocessors * gpu_.resident_blocks(tiling.threads(), tiling.shared_bytes);
  }

  const GpuLimits& gpu_;
  Projection group_;
  gemv::Plan plan_;
  Groups groups_;
  gemv::Problem problem_{};
};

}  // namespace

void launch_grouped(const Launcher& launcher, const GroupedProjection& job, float* room, Type model_type) {
  if (takes_gemv(launcher, job)) return GroupedGemv(launcher, job, model_type).launch(launcher, room);
  if (suits_grouped_gemm(job)) return launch_grouped_gemm(launcher, job, room, model_type);
  launch_fallback(launcher, job);
}

void launch_routed_mlp(Launcher launcher, const RoutedMlp& jobs, float* room, Type model_type) {
  if (!takes_gemv(launcher, jobs.up) || !takes_gemv(launcher, jobs.down)) {
    launch_routing(launcher, jobs.routing, room);
    launcher.may_overlap = true;
    launch_grouped(launcher, jobs.up, room, model_type);
    return launch_grouped(launcher, jobs.down, room, model_type);
  }
  GroupedGemv up(launcher, jobs.up, model_type);
  GroupedGemv down(launcher, jobs.down, model_type);
  if (up.can_route(jobs.routing) && down.can_route(jobs.routing)) {
    up.route(jobs.routing);
    down.route(jobs.routing);
  } else {
    launch_routing(launcher, jobs.routing, room);
    launcher.may_overlap = true;
  }
  up.prefetch(jobs.down.matrices);
  up.launch(launcher, room);
  launcher.may_overlap = true;
  down.follow();
  if (jobs.next != nullptr) down.prefetch(*jobs.next);
  down.launch(launcher, room);
}

ExpertTypes output_types(const Launcher& launcher, const Experts& experts, int64_t tokens, Type model_type) {
  const Linear& down = experts.down.first.parts[0];
  if (tokens <= gemv::kMaxUnroundedTokens || !is_as_precise(experts.up.first.parts[0], model_type) ||
      !is_as_precise(down, model_type))
    return {};
  if (tokens > kGroupLines && !has_few_slots(tokens * experts.top_k, experts.up.experts, true))
    return {model_type, model_type};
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
