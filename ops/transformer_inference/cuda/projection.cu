#include "cuda/projection.cuh"

#include <algorithm>
#include <optional>

#include "backend.hpp"
#include "cuda/gemm/gemm.cuh"
#include "cuda/gemv/gemv.cuh"
#include "cuda/sm90/gemm/kernel.cuh"

namespace opsmith::inference {
namespace {

// Hopper's GEMM is faster than the GEMV beyond this.
constexpr int64_t kMaxHopperGemvTokens = 16;

bool wants_gemm(const Launcher& launcher, const Linear& linear, int64_t tokens, bool may_round_inputs) {
  if (tokens > gemv::max_tokens(launcher, linear, may_round_inputs)) return true;
  return tokens > kMaxHopperGemvTokens && gemm::sm90::is_available(launcher);
}

bool takes_gemm(const Launcher& launcher, const Projection& job) {
  return suits_gemm(job) && wants_gemm(launcher, job.matrices.parts[0], job.tokens, job.may_round_inputs);
}

// The same job for at most `count` tokens from `first` on.
Projection for_tokens(Projection job, int64_t first, int64_t count) {
  job.tokens = std::min(job.tokens - first, count);
  job.x = job.x + first * job.matrices.columns();
  job.out = job.out + first * job.matrices.outputs();
  if (job.residual != nullptr) job.residual += first * job.matrices.outputs();
  return job;
}

int64_t gemv_tokens(const Launcher& launcher, const Projection& job, bool has_room) {
  if (!gemv::is_fast_for(job)) return job.tokens;
  return has_room ? gemv::max_tokens(launcher, job.matrices.parts[0], job.may_round_inputs) : gemv::kMaxUnroundedTokens;
}

// Of a job that is one GEMV.
std::optional<gemv::Plan> plan_of(const Launcher& launcher, const Projection* job, bool has_room, Type model_type) {
  if (job == nullptr || (has_room && takes_gemm(launcher, *job)) || job->tokens > gemv_tokens(launcher, *job, has_room))
    return {};
  return gemv::plan(launcher, *job, has_room, model_type);
}

}  // namespace

void launch_projection(const Launcher& launcher, const Projection& job, float* room, const Surroundings& surroundings) {
  const bool has_room = room != nullptr;
  const auto if_gemm = [&](const Projection* each) {
    return each != nullptr && takes_gemm(launcher, *each) ? each : nullptr;
  };
  if (has_room && takes_gemm(launcher, job)) {
    return launch_gemm(launcher, job, room,
                       {surroundings.model_type, if_gemm(surroundings.before), if_gemm(surroundings.after)});
  }
  const auto plan = [&](const Projection* each) { return plan_of(launcher, each, has_room, surroundings.model_type); };
  if (const auto whole = plan(&job))
    return gemv::launch(launcher, *whole, room, plan(surroundings.before), plan(surroundings.after));
  const int64_t count = gemv_tokens(launcher, job, has_room);
  for (int64_t first = 0; first < job.tokens; first += count) {
    const Projection slice = for_tokens(job, first, count);
    gemv::launch(launcher, gemv::plan(launcher, slice, has_room, surroundings.model_type), room, {}, {});
  }
}

int64_t projection_workspace(const Matrices& matrices, int64_t tokens) {
  const bool is_always_gemv = tokens <= gemv::max_lines(true) / 2;
  return std::max(gemv::workspace(matrices, tokens), is_always_gemv ? 0 : gemm_workspace(matrices, tokens));
}

Type narrow_type(const Launcher& launcher, const Linear& linear, int64_t tokens, Type model_type) {
  if (tokens <= gemv::kMaxUnroundedTokens || !is_as_precise(linear, model_type)) return Type::kFloat32;
  const bool is_gemm = wants_gemm(launcher, linear, tokens, true) && suits_gemm(Matrices::only(linear));
  return is_gemm || gemv::takes_inputs(launcher, linear, model_type) ? model_type : Type::kFloat32;
}

int64_t backend_workspace(const Matrices& matrices, int64_t tokens) { return projection_workspace(matrices, tokens); }

void run(const Context& context, const Projection& job, float* workspace) {
  launch_projection(Launcher(context), job, workspace, {.model_type = job.out.type});
}

}  // namespace opsmith::inference
