// The grouped product for any size, type and alignment, in float32 arithmetic. It is slow: a warp takes one output of a
// slot at a time, and reads a weight at a time.
#include "cuda/moe/grouped.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference::moe {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpOutputs = 8;

// The first whose end lies past the slot, or one past the last.
__device__ __forceinline__ int expert_of(const GroupedProjection& job, int64_t slot) {
  int low = 0;
  for (int high = job.matrices.experts; low < high;) {
    const int middle = (low + high) / 2;
    if (job.ends[middle] > slot) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) grouped_fallback(const __grid_constant__ GroupedProjection job) {
  const int slot = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize;
  const int expert = expert_of(job, slot);
  if (expert == job.matrices.experts) return;
  const Matrices& shape = job.matrices.first;
  const auto columns = static_cast<int>(shape.columns());
  const Floats x = job.x + int64_t{input_rows_of(job).of(slot)} * columns;
  const Norm& norm = job.norm;
  Moments moments{0, 1};
  if (norm.weight) {
    MomentSums sums = norm.centres() ? MomentSums(x.as<float>(), columns) : MomentSums();
    for (int column = lane; column < columns; column += kWarpSize) sums.add({x.get(column)}, 1);
    moments = sums.of_warp(norm);
  }
  const auto input = [&](int column) {
    if (!norm.weight) return x.get(column);
    return (x.get(column) - moments.mean) * moments.scale * norm.gain(column) +
           (norm.centres() ? norm.bias.get(column) : 0.0F);
  };
  for (int64_t row = blockIdx.y * kWarps + threadIdx.x / kWarpSize; row < shape.outputs(); row += gridDim.y * kWarps) {
    float value = 0;
#pragma unroll 1
    for (int half = 0; half <= shape.gated; ++half) {
      const Linear linear = job.matrices.of(expert, half);
      float sum = 0;
#pragma unroll 1
      for (int column = lane; column < columns; column += kWarpSize) sum += linear.at(row, column) * input(column);
      sum = reduce_lanes(sum, Sum{}) + (linear.bias ? linear.bias.get(row) : 0.0F);
      value = half == 0 ? activate(job.activation, sum) : value * sum;
    }
    if (lane == 0) job.out.set(slot * shape.outputs() + row, value);
  }
}

}  // namespace

void launch_fallback(const Launcher& launcher, const GroupedProjection& job) {
  constexpr int64_t kMaxGridHeight = 65535;
  const int64_t row_blocks = ceil_div<int64_t>(job.matrices.first.outputs(), kWarps * kWarpOutputs);
  launcher.launch(grouped_fallback, {dim3(job.slots, std::min(row_blocks, kMaxGridHeight)), kWarps * kWarpSize}, job);
}

}  // namespace opsmith::inference::moe
