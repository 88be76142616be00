// The weighted sum of each token's experts. The grid is (token, stretch of columns), and a thread takes four columns.
#include "backend.hpp"
#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/moe/moe.cuh"

namespace opsmith::inference {
namespace moe {
namespace {

constexpr int kThreads = 128;

__device__ __forceinline__ void add_weighted(Quad& sum, float weight, const Quad& row) {
#pragma unroll
  for (int index = 0; index < 4; ++index) sum.at[index] += weight * row.at[index];
}

template <class Element, bool Aligned>
__global__ void __launch_bounds__(kThreads) weighted_sum(const WeightedSum job) {
  constexpr int kTogether = Aligned ? 8 : 1;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const Routes& routes = job.routes;
  const int64_t token = blockIdx.x;
  // Lane k holds the kth pick.
  const int64_t pick = token * routes.top_k + min(static_cast<int>(threadIdx.x % kWarpSize), routes.top_k - 1);
  const int slot = routes.slots[pick];
  const float weight = routes.weights[pick];
  const float gate = job.shared == nullptr ? 0.0F : 1.0F / (1.0F + expf(-job.shared_gate[token]));
#pragma unroll 1
  for (int64_t start = blockIdx.y * 4 * kThreads; start < job.width; start += gridDim.y * 4 * kThreads) {
    const int64_t column = start + 4 * threadIdx.x;
    const int64_t place = token * job.width + column;
    const auto valid = static_cast<int>(min(job.width - column, int64_t{4}));
    Quad sum = load_quad<Aligned>(job.residual + place, job.residual == nullptr ? 0 : valid);
    const Quad shared = load_quad<Aligned>(job.shared + place, job.shared == nullptr ? 0 : valid);
#pragma unroll 1
    for (int first = 0; first < routes.top_k; first += kTogether) {
      Quad rows[kTogether];
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const Element* row = job.rows.as<Element>() + __shfl_sync(kAllLanes, slot, first + index) * job.width;
        rows[index] = load_quad<Aligned>(row + column, first + index < routes.top_k ? valid : 0);
      }
#pragma unroll
      for (int index = 0; index < kTogether; ++index) {
        const float factor = __shfl_sync(kAllLanes, weight, first + index);
        if (first + index < routes.top_k) add_weighted(sum, factor, rows[index]);
      }
    }
    if (job.shared != nullptr) add_weighted(sum, gate, shared);
    if (valid > 0) store_quad<Aligned>(job.out, place, valid, sum);
  }
}

}  // namespace

void launch_weighted_sum(const Launcher& launcher, const WeightedSum& job) {
  constexpr int64_t kMaxGridHeight = 65535;
  const bool aligned = job.width % 4 == 0 && job.rows.aligned_to(4) && job.out.aligned_to(4) &&
                       is_aligned(job.residual, 16) && is_aligned(job.shared, 16);
  const auto kernel = with_element(job.rows.type, [&]<class Element>(Element) {
    return aligned ? weighted_sum<Element, true> : weighted_sum<Element, false>;
  });
  const dim3 blocks(job.routes.tokens, std::min(ceil_div<int64_t>(job.width, 4 * kThreads), kMaxGridHeight));
  // It asks for shared memory as the GEMV does, so that the next one loads its weights meanwhile.
  launcher.overlapped(kernel, {.blocks = blocks, .threads = kThreads, .shared_percent = 100}, job);
}

}  // namespace moe

void run(const Context& context, const WeightedSum& job) { moe::launch_weighted_sum(Launcher(context), job); }

}  // namespace opsmith::inference
