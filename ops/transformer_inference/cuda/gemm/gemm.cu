// Decides the form of a GEMM's operands, and launches its prologue and its kernel.
//
//     weights                            inputs              tensor cores take
//     16-bit, of the model's type        rounded             both as they are
//     codes, in a 16-bit model           rounded             float16, with a scale for each row and k-tile
//     any other                          two parts           the same; float32 weights also in two parts
#include "cuda/gemm/gemm.cuh"

#include "cuda/gemm/problem.cuh"
#include "cuda/sm90/gemm/kernel.cuh"

namespace opsmith::inference {
namespace gemm {
namespace {

int row_tiles_of(const Matrices& matrices) {
  int panels = 0;
  for (int part = 0; part < matrices.count; ++part) panels += panels_of(matrices.parts[part]);
  return ceil_div(panels, 2);
}

// Offsets in the workspace, in floats, each a whole number of cache lines. The inputs come first.
struct Layout {
  int64_t input_pitch;
  int64_t unscales;
  int64_t partial_sums;
  int64_t end;

  Layout(const Matrices& matrices, int64_t tokens)
      : input_pitch(ceil_div<int64_t>(matrices.columns(), kTileColumns) * kTileColumns),
        unscales(tokens * input_pitch),
        partial_sums(unscales + ceil_div<int64_t>(tokens, 32) * 32) {
    const int64_t sums =
        ceil_div<int64_t>(tokens, 2 * kWarpTokens) * 2 * kWarpTokens * row_tiles_of(matrices) * kTileRows;
    end = partial_sums + std::min(kMaxSplits * sums, kMaxPartialSums);
  }
};

Problem problem_of(const Launcher& launcher, const Projection& job, float* room) {
  const Matrices& matrices = job.matrices;
  const Linear& linear = matrices.parts[0];
  const Layout layout(matrices, job.tokens);
  const bool is_native =
      linear.bits() == 16 && (linear.weight.type == Type::kFloat16 || launcher.gpu.architecture >= 80);
  const bool is_rounded = job.may_round_inputs && linear.bits() < 32;
  const Shape shape{.tokens = static_cast<int>(job.tokens),
                    .row_tiles = row_tiles_of(matrices),
                    .k_tiles = static_cast<int>(layout.input_pitch / kTileColumns),
                    .weight_bits = static_cast<int>(linear.bits()),
                    .input_parts = is_rounded ? 1 : 2,
                    .decodes = !(is_native && is_rounded)};
  const Type operand = shape.decodes ? Type::kFloat16 : linear.weight.type;
  const bool vectorised = job.out.aligned_to(4) && is_aligned(job.residual, 16) &&
                          std::all_of(matrices.parts, matrices.parts + matrices.count,
                                      [](const Linear& part) { return part.rows % 4 == 0; });
  if (!shape.decodes && !job.norm.weight && job.x.type == operand)
    return {job, shape, job.x, static_cast<int>(linear.columns), nullptr, vectorised};
  float* unscales = operand == Type::kFloat16 ? room + layout.unscales : nullptr;
  return {job, shape, {room, operand}, static_cast<int>(layout.input_pitch), unscales, vectorised};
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

void launch_gemm(Launcher launcher, const Projection& job, float* room) {
  using namespace gemm;
  const Problem problem = problem_of(launcher, job, room);
  if (problem.inputs.data == room) {
    launch_prologue(launcher, problem);
    launcher.may_overlap = true;
  }
  const GpuLimits& gpu = launcher.gpu;
  if (sm90::is_available(launcher)) return sm90::launch(launcher, problem, sm90::tile(problem.shape, gpu));
  launch_mma(launcher, problem, tile(problem.shape, gpu), room + Layout(job.matrices, job.tokens).partial_sums);
}

}  // namespace opsmith::inference
