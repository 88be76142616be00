// A single token's routed MLP in two launches, where a kernel's latency costs as much as several experts' weights.
// Both run the dense GEMV's block, and only tell its producers where the weights lie.
//
//   up     The grid is (block of rows, 1, 1 + pick). Each block finds its expert in the router's logits, and scales its
//          outputs by that expert's weight. The first block only leaves the picks for the next launch.
//   down   The weighted sum is then one product, of all the inner values and the chosen matrices side by side:
//
//              out = residual + | down[pick 0] | down[pick 1] | ... | inner
#include "cuda/gemv/kernel.cuh"
#include "cuda/moe/grouped.cuh"
#include "cuda/moe/top_k.cuh"

namespace opsmith::inference::moe {
namespace {

__device__ __forceinline__ Pick wait_and_pick(const Routing& routing, int count) {
  wait_for_earlier_kernels();
  return pick_experts<kFewExperts / kWarpSize>(routing, 0, count);
}

class TokenHooks {
 public:
  __device__ __forceinline__ TokenHooks(const gemv::Problem& problem, const TokenRoutes& routes)
      : problem_(problem), routes_(routes) {}

  // In the down product, lane k gets the displacement of pick k's stages.
  __device__ __forceinline__ void start() {
    const Routes& routes = routes_.routing.routes;
    const int team = problem_.tiling.team_threads;
    const int half = problem_.epilogue.gated && (threadIdx.x & team / 2) != 0;
    const ExpertStrides apart = routes_.strides[routes_.is_down ? 2 : half];
    int skipped = 0;
    if (routes_.is_down) {
      const int pick = min(static_cast<int>(threadIdx.x % kWarpSize), routes.top_k - 1);
      expert_ = __ldcg(routes.slots + pick);
      skipped = pick * routes_.expert_stages;
    } else {
      // The memory is idle until some blocks know their expert, so none looks further than its own.
      expert_ = __shfl_sync(kAllLanes, wait_and_pick(routes_.routing, blockIdx.z).expert, blockIdx.z - 1);
    }
    own_ = {gemv::offset_of(expert_, apart) - skipped * problem_.weight_copies.stage_step,
            expert_ * apart.scales - skipped * problem_.scale_copies.stage_step};
  }

  __device__ __forceinline__ void after_start() {
    if (routes_.is_down) return;
    const Routing& routing = routes_.routing;
    scale_ = __shfl_sync(kAllLanes, wait_and_pick(routing, routing.routes.top_k).weight, blockIdx.z - 1);
  }

  __device__ __forceinline__ gemv::Displacement displacement(int stage) const {
    if (!routes_.is_down) return own_;
    const int pick = stage / routes_.expert_stages;
    return {__shfl_sync(kAllLanes, own_.weights, pick), __shfl_sync(kAllLanes, own_.scales, pick)};
  }

  // The up product brings its own expert's next matrix, and the down product the next layer's first.
  __device__ __forceinline__ void prefetch() const {
    gemv::prefetch_upcoming(problem_, blockIdx.x, routes_.is_down ? 0 : gemv::offset_of(expert_, routes_.strides[2]));
  }

  __device__ __forceinline__ float scale() const { return scale_; }

 private:
  const gemv::Problem& problem_;
  const TokenRoutes& routes_;
  int expert_ = 0;
  float scale_ = 1;
  gemv::Displacement own_;
};

// The down product starts only once this block has ended, so it may read the picks before its wait.
__device__ __forceinline__ void leave_picks(const TokenRoutes& routes) {
  const Routes& to = routes.routing.routes;
  prefetch_offsets(routes.strides, to.experts);
  if (threadIdx.x >= kWarpSize) return;
  const Pick pick = wait_and_pick(routes.routing, to.top_k);
  if (threadIdx.x < to.top_k) to.slots[threadIdx.x] = pick.expert;
  __threadfence();
}

template <gemv::Formats Which>
__global__ void __launch_bounds__(gemv::max_warps(1, gemv::kArchitecture) * kWarpSize, 1)
    token_gemv(const __grid_constant__ gemv::Problem problem, const __grid_constant__ TokenRoutes routes) {
  extern __shared__ __align__(128) char token_room[];
  if (!routes.is_down && blockIdx.z == 0) {
    if (blockIdx.x == 0) leave_picks(routes);
    return;
  }
  let_next_kernel_start();
  // Only the outputs are the pick's own.
  const gemv::Group group{.tokens = 1, .first_token = routes.is_down ? 0 : static_cast<int>(blockIdx.z) - 1};
  gemv::run_block<1, true, Which>(problem, group, token_room, TokenHooks(problem, routes));
}

}  // namespace

void launch_for_token(const Launcher& launcher, const gemv::Problem& problem, const TokenRoutes& routes) {
  const int depth = routes.is_down ? 1 : 1 + routes.routing.routes.top_k;
  const auto kernel =
      gemv::is_native(problem) ? token_gemv<gemv::Formats::kNative> : token_gemv<gemv::Formats::kOthers>;
  launcher.overlapped(kernel, gemv::grid_of(problem.tiling, depth), problem, routes);
}

}  // namespace opsmith::inference::moe
