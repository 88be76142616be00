#include "cuda/projection.cuh"

#include "cuda/gemv/gemv.cuh"

namespace opsmith::inference {
namespace {

// A matrix of up to this many weights fits the registers of a large GPU, all at once.
constexpr int64_t kMaxPreloadedWeights = 5'000'000;
constexpr int64_t kMaxPreloadedTokens = 16;

}  // namespace

void launch_projection(const Launcher& launcher, const Projection& job, float* room) {
  const Product first = job.part(0);
  const bool is_small = job.matrices.count == 1 && first.linear.rows * first.linear.columns <= kMaxPreloadedWeights &&
                        job.tokens <= kMaxPreloadedTokens;
  if (!(is_small && suits_preloaded_gemv(launcher, first)) && suits_streamed_gemv(launcher, job))
    return launch_streamed_gemv(launcher, job, room);
  for (int index = 0; index < job.matrices.count; ++index) {
    const Product part = job.part(index);
    if (part.linear.column_major) {
      launch_column_major_gemv(launcher, part);
    } else {
      (suits_preloaded_gemv(launcher, part) ? launch_preloaded_gemv : launch_simt_gemv)(launcher, part);
    }
  }
}

int64_t projection_workspace(const Matrices& matrices, int64_t tokens) {
  return streamed_gemv_floats(tokens, matrices.columns());
}

Type narrow_type(const Launcher&, const Linear&, int64_t, Type) { return Type::kFloat32; }

}  // namespace opsmith::inference
