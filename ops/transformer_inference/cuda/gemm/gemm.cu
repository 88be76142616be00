// Decides the form of a GEMM's operands, and launches its prologue and its kernel.
//
//     case                                            inputs                weights
//     a 16-bit model, with its own type or codes      rounded to its type   as they are, or decoded to its type
//     the same in float16, if it exceeds float16      scaled into float16   the same
//     the same in bfloat16 on sm_75                   scaled into float16   float16, scaled for each row and k-tile
//     any other                                       the same, two parts   the same; float32 also in two parts
#include "cuda/gemm/gemm.cuh"

#include "cuda/gemm/problem.cuh"
#include "cuda/sm90/gemm/cost_model.hpp"
#include "cuda/sm90/gemm/kernel.cuh"

namespace opsmith::inference {
namespace gemm {
namespace {

constexpr int64_t kMaxFusedNormWidth = 16384;

int row_tiles_of(const Matrices& matrices) {
  int panels = 0;
  for (int part = 0; part < matrices.count; ++part) panels += panels_of(matrices.parts[part]);
  return ceil_div(panels, 2);
}

// Offsets in the workspace, in floats, each a whole number of cache lines. The inputs come first. A FusedNorm lies in
// the same place, for the GEMM that writes it as for the one that reads it. A grouped GEMM has no partial sums, and
// lists its tiles there.
struct Layout {
  int64_t input_pitch;
  int64_t unscales;
  int64_t partial_sums;
  int64_t end;

  Layout(const Matrices& matrices, int64_t tokens)
      : input_pitch(ceil_div<int64_t>(matrices.columns(), kTileColumns) * kTileColumns) {
    const int64_t fused_width = matrices.count == 1 ? std::min(matrices.outputs(), kMaxFusedNormWidth) : 0;
    unscales = tokens * std::max(input_pitch, ceil_div<int64_t>(fused_width, 32) * 32);
    partial_sums = unscales + ceil_div<int64_t>(tokens, 32) * 32;
    end = partial_sums + partial_floats(row_tiles_of(matrices), tokens);
  }
};

// The most that a grouped GEMM has, in any tiling.
int64_t listed_tiles(const ExpertMatrices& matrices, int64_t slots) {
  return row_tiles_of(matrices.first) * (slots / sm90::kTokenStep + std::min<int64_t>(matrices.experts, slots));
}

Projection projection_of(const GroupedProjection& job) {
  return {.matrices = job.matrices.first,
          .norm = job.norm,
          .x = job.x,
          .tokens = job.slots,
          .activation = job.activation,
          .out = job.out,
          .may_round_inputs = job.may_round_inputs};
}

FusedNorm fused_norm_of(const Projection& job, float* room) {
  return {job.norm.weight, job.norm.offset, reinterpret_cast<Bfloat16*>(room), room + job.tokens * job.norm.width / 2};
}

bool is_vectorised(const Projection& job) {
  return job.out.aligned_to(4) && is_aligned(job.residual, 16) &&
         std::all_of(job.matrices.parts, job.matrices.parts + job.matrices.count,
                     [](const Linear& part) { return part.rows % 4 == 0; });
}

Ending ending_of(const Projection& job, Type model_type) {
  if (!is_vectorised(job)) return Ending::kAny;
  if (job.out.type == Type::kFloat32 && job.activation == Activation::kIdentity && !job.matrices.gated)
    return job.residual == nullptr ? Ending::kWidened : Ending::kResidual;
  if (job.out.type != model_type || job.residual != nullptr) return Ending::kAny;
  if (job.activation == Activation::kIdentity) return job.matrices.gated ? Ending::kAny : Ending::kActivated;
  if (logistic_of(job.activation).linear == 0) return Ending::kAny;
  return job.matrices.gated ? Ending::kGated : Ending::kActivated;
}

class Planner {
 public:
  Planner(const GpuLimits& gpu, const Surroundings& surroundings) : gpu_(gpu), surroundings_(surroundings) {}

  Problem problem_of(const Projection& job, float* room) const {
    const Linear& linear = job.matrices.parts[0];
    const Layout layout(job.matrices, job.tokens);
    Problem problem{.job = job,
                    .shape = {.tokens = static_cast<int>(job.tokens),
                              .row_tiles = row_tiles_of(job.matrices),
                              .k_tiles = static_cast<int>(layout.input_pitch / kTileColumns),
                              .weight_bits = static_cast<int>(linear.bits()),
                              .input_parts = job.may_round_inputs ? 1 : 2,
                              .is_scaled = is_scaled(job)},
                    .inputs = {room, is_scaled(job) ? Type::kFloat16 : surroundings_.model_type},
                    .input_pitch = static_cast<int>(linear.columns),
                    .vectorised = is_vectorised(job),
                    .ending = ending_of(job, surroundings_.model_type)};
    if (fuses_norm(surroundings_.before, &job)) {
      problem.squares = fused_norm_of(job, room).squares;
    } else if (has_ready_inputs(job)) {
      problem.inputs = job.x;
    } else {
      problem.input_pitch = static_cast<int>(layout.input_pitch);
    }
    if (scales_inputs(job)) problem.unscales = room + layout.unscales;
    if (fuses_norm(&job, surroundings_.after)) problem.next_norm = fused_norm_of(*surroundings_.after, room);
    return problem;
  }

  Problem problem_of(const GroupedProjection& job, float* room) const {
    Problem problem = problem_of(projection_of(job), room);
    const Layout layout(job.matrices.first, job.slots);
    problem.shape.groups = static_cast<int>(std::min<int64_t>(job.matrices.experts, job.slots));
    problem.shape.max_group = static_cast<int>(std::clamp<int64_t>(job.max_group, 1, job.slots));
    auto* list = reinterpret_cast<TileIndex*>(room + layout.partial_sums);
    problem.grouping = {
        job.matrices, job.ends, job.slot_tokens, static_cast<int>(job.x_rows), list + 1, reinterpret_cast<int*>(list)};
    if (job.slot_tokens != nullptr) {
      problem.inputs.data = room;
      problem.input_pitch = static_cast<int>(layout.input_pitch);
    }
    return problem;
  }

 private:
  bool is_scaled(const Projection& job) const {
    return !job.may_round_inputs || (surroundings_.model_type == Type::kBfloat16 && gpu_.architecture < 80);
  }

  bool scales_inputs(const Projection& job) const { return is_scaled(job) || job.exceeds_float16; }

  bool has_ready_inputs(const Projection& job) const {
    return !scales_inputs(job) && !job.norm.weight && job.x.type == surroundings_.model_type;
  }

  // The first one's own inputs must not lie in the room.
  bool fuses_norm(const Projection* first, const Projection* second) const {
    if (first == nullptr || second == nullptr || surroundings_.model_type != Type::kBfloat16) return false;
    const Norm& norm = second->norm;
    return norm.weight && !norm.centres() && norm.width <= kMaxFusedNormWidth && !is_scaled(*second) &&
           second->x == first->out && second->tokens == first->tokens && norm.width == first->matrices.outputs() &&
           first->matrices.count == 1 && has_ready_inputs(*first) &&
           ending_of(*first, Type::kBfloat16) == Ending::kResidual;
  }

  const GpuLimits& gpu_;
  const Surroundings& surroundings_;
};

void launch(Launcher launcher, const Problem& problem, float* room) {
  if (problem.inputs.data == room && problem.squares == nullptr) {
    launch_prologue(launcher, problem);
    launcher.may_overlap = true;
  }
  float* partial_sums = room + Layout(problem.job.matrices, problem.job.tokens).partial_sums;
  if (sm90::is_available(launcher)) {
    return sm90::launch(launcher, problem, sm90::tile(problem.shape, launcher.gpu, sm90::clusters_of(launcher)),
                        partial_sums);
  }
  portable::launch(launcher, problem, portable::tile(problem.shape, launcher.gpu), partial_sums);
}

}  // namespace
}  // namespace gemm

bool suits_gemm(const Matrices& matrices) {
  return std::all_of(matrices.parts, matrices.parts + matrices.count, [&](const Linear& part) {
    const int64_t line_bits = (part.column_major ? part.rows : part.columns) * part.bits();
    return part.column_major == matrices.parts[0].column_major && part.columns % 8 == 0 && line_bits % 128 == 0 &&
           is_aligned(part.weight.data, 16);
  });
}

bool suits_gemm(const Projection& job) {
  return suits_gemm(job.matrices) && is_aligned(job.x.data, 16) && job.norm.weight.aligned_to(4) &&
         job.norm.bias.aligned_to(4);
}

int64_t gemm_workspace(const Matrices& matrices, int64_t tokens) { return gemm::Layout(matrices, tokens).end; }

void launch_gemm(const Launcher& launcher, const Projection& job, float* room, const Surroundings& surroundings) {
  gemm::launch(launcher, gemm::Planner(launcher.gpu, surroundings).problem_of(job, room), room);
}

bool suits_grouped_gemm(const GroupedProjection& job) {
  constexpr int64_t kMaxSlots = 1 << 25;  // so that all experts' tiles can be counted in 32 bits, whatever the ends
  const ExpertMatrices& matrices = job.matrices;
  return suits_gemm(gemm::projection_of(job)) && job.slots <= kMaxSlots && job.x_rows <= INT32_MAX &&
         gemm::listed_tiles(matrices, job.slots) <= INT32_MAX / 2 &&
         std::all_of(matrices.strides, matrices.strides + matrices.first.count,
                     [](const ExpertStrides& apart) { return apart.weight % 16 == 0; });
}

int64_t grouped_gemm_workspace(const ExpertMatrices& matrices, int64_t slots) {
  static_assert(sizeof(gemm::TileIndex) == 4 * sizeof(float));
  return gemm::Layout(matrices.first, slots).partial_sums + 4 * (1 + gemm::listed_tiles(matrices, slots));
}

void launch_grouped_gemm(const Launcher& launcher, const GroupedProjection& job, float* room, Type model_type) {
  if (job.slots == 0) return;
  const Linear& linear = job.matrices.first.parts[0];
  const Surroundings surroundings{.model_type = linear.coded() ? model_type : linear.weight.type};
  gemm::launch(launcher, gemm::Planner(launcher.gpu, surroundings).problem_of(job, room), room);
}

}  // namespace opsmith::inference
