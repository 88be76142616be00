// The GEMV of a dense matrix. The grid is (block of rows, split of the columns).
#include "cuda/gemv/kernel.cuh"

namespace opsmith::inference::gemv {
namespace {

struct DenseHooks : Hooks {
  const Problem& problem;

  __device__ __forceinline__ void prefetch() const {
    prefetch_upcoming(problem, gridDim.x * (gridDim.y - blockIdx.y) - 1 - blockIdx.x);
  }
};

template <int LineTiles, bool Converts, Formats Which = Formats::kAll>
__global__ void __launch_bounds__(max_warps(LineTiles, kArchitecture) * kWarpSize, 1)
    gemv(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) char gemv_room[];
  // With split-K, the next kernel counts on all earlier ones being done.
  if (problem.tiling.splits == 1) let_next_kernel_start();
  run_block<LineTiles, Converts, Which>(problem, {problem.tokens}, gemv_room, DenseHooks{{}, problem});
}

}  // namespace

void launch_kernel(const Launcher& launcher, const Problem& problem) {
  const Tiling& tiling = problem.tiling;
  const auto converting = is_native(problem) ? gemv<1, true, Formats::kNative> : gemv<1, true, Formats::kOthers>;
  const auto kernel = problem.lines == nullptr ? converting
                      : tiling.line_tiles == 1 ? gemv<1, false>
                      : tiling.line_tiles == 2 ? gemv<2, false>
                                               : gemv<4, false>;
  launcher.overlapped(kernel, grid_of(tiling), problem);
}

}  // namespace opsmith::inference::gemv
