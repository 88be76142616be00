#include "cuda/projection.cuh"

#include <algorithm>

#include "backend.hpp"
#include "cuda/gemm/gemm.cuh"
#include "cuda/gemv/gemv.cuh"
#include "cuda/sm90/gemm/kernel.cuh"

namespace opsmith::inference {
namespace {

// A matrix of up to this many weights fits the registers of a large GPU, all at once.
constexpr int64_t kMaxPreloadedWeights = 5'000'000;
constexpr int64_t kMaxPreloadedTokens = 16;

// Beyond these the GEMM is faster than a GEMV in float32 arithmetic, and than one on tensor cores. Hopper's takes over
// sooner if it has nothing to decode.
constexpr int64_t kMaxSimtTokens = 8;
constexpr int64_t kMaxGemvTokens = 32;
constexpr int64_t kMaxHopperGemvTokens = 16;

constexpr int64_t kMaxGateTokens = 128;

bool wants_gemm(const Launcher& launcher, const Linear& linear, int64_t tokens, bool may_round_inputs) {
  if (linear.column_major || !has_tensor_cores_for(launcher, linear)) return tokens > kMaxSimtTokens;
  if (tokens > kMaxGemvTokens) return true;
  return tokens > kMaxHopperGemvTokens && may_round_inputs && !linear.coded() && gemm::sm90::is_available(launcher);
}

bool takes_gemm(const Launcher& launcher, const Projection& job) {
  return suits_gemm(job) && (job.x.type != Type::kFloat32 ||
                             wants_gemm(launcher, job.matrices.parts[0], job.tokens, job.may_round_inputs));
}

void launch_part(const Launcher& launcher, const Product& job) {
  if (job.linear.column_major) return launch_column_major_gemv(launcher, job);
  (suits_preloaded_gemv(launcher, job) ? launch_preloaded_gemv : launch_simt_gemv)(launcher, job);
}

void launch_gemv(const Launcher& launcher, const Projection& job, float* room) {
  const Product first = job.part(0);
  const bool is_small = job.matrices.count == 1 && first.linear.rows * first.linear.columns <= kMaxPreloadedWeights &&
                        job.tokens <= kMaxPreloadedTokens;
  if (!(is_small && suits_preloaded_gemv(launcher, first)) && suits_streamed_gemv(launcher, job))
    return launch_streamed_gemv(launcher, job, room);
  if (!job.matrices.gated || job.out.type == Type::kFloat32) {
    for (int index = 0; index < job.matrices.count; ++index) launch_part(launcher, job.part(index));
    return;
  }
  // The gate's float32 outputs do not fit `out`, so they wait in `room`.
  for (int64_t token = 0; token < job.tokens; token += kMaxGateTokens) {
    Product gate = first.for_tokens(token, kMaxGateTokens);
    Product up = job.part(1).for_tokens(token, kMaxGateTokens);
    gate.out = {room};
    up.factor = room;
    launch_part(launcher, gate);
    launch_part(launcher, up);
  }
}

}  // namespace

void launch_projection(const Launcher& launcher, const Projection& job, float* room, const Surroundings& surroundings) {
  const auto if_gemm = [&](const Projection* each) {
    return each != nullptr && takes_gemm(launcher, *each) ? each : nullptr;
  };
  if (room != nullptr && takes_gemm(launcher, job)) {
    return launch_gemm(launcher, job, room,
                       {surroundings.model_type, if_gemm(surroundings.before), if_gemm(surroundings.after)});
  }
  require(job.x.type == Type::kFloat32, "this matrix takes only float32 inputs");
  launch_gemv(launcher, job, room);
}

int64_t projection_workspace(const Matrices& matrices, int64_t tokens) {
  const int64_t for_gemv = streamed_gemv_floats(tokens, matrices.columns());
  if (tokens <= kMaxSimtTokens) return for_gemv;
  const int64_t for_gate = matrices.gated ? kMaxGateTokens * matrices.outputs() : 0;
  return std::max({for_gemv, for_gate, gemm_workspace(matrices, tokens)});
}

Type narrow_type(const Launcher& launcher, const Linear& linear, int64_t tokens, Type model_type) {
  const bool is_narrow = is_as_precise(linear, model_type) && wants_gemm(launcher, linear, tokens, true) &&
                         suits_gemm(Matrices::only(linear));
  return is_narrow ? model_type : Type::kFloat32;
}

int64_t backend_workspace(const Matrices& matrices, int64_t tokens) { return projection_workspace(matrices, tokens); }

void run(const Context& context, const Projection& job, float* workspace) {
  launch_projection(Launcher(context), job, workspace, {.model_type = job.out.type});
}

}  // namespace opsmith::inference
