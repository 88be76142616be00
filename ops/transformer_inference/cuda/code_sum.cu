// The sum of a frame's embeddings, with a thread for each element.
#include "code_sum.hpp"
#include "common/launch.cuh"

namespace opsmith::inference {
namespace {

constexpr int kThreads = 128;

__global__ void sum_codes(const __grid_constant__ CodeSum job) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < job.sequences * job.width) job.fill(item / job.width, item % job.width);
}

}  // namespace

void run(const Context& context, const CodeSum& job) {
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(job.sequences * job.width, kThreads));
  Launcher(context).launch(sum_codes, {blocks, kThreads}, job);
}

}  // namespace opsmith::inference
