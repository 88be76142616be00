// out = x * factor, on a GPU.
#include <cuda_runtime.h>

#include <cstdint>

#include "common/check.cuh"
#include "opsmith/op.hpp"
#include "scale.hpp"

namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 65536;

// Each thread steps through the tensor by the size of the grid. Indices are 64-bit, so any size works.
__global__ void scale_kernel(const float* x, float* out, int64_t count, float factor) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count; index += step) {
    out[index] = x[index] * factor;
  }
}

void scale(const opsmith::Context& context, const opsmith::Tensor& x, const opsmith::Tensor& out, double factor) {
  check_scale(x, out);
  const int64_t count = x.count();
  if (count == 0) return;  // CUDA refuses an empty grid

  const int64_t needed = (count + kThreads - 1) / kThreads;
  const auto blocks = static_cast<unsigned>(needed < kMostBlocks ? needed : kMostBlocks);
  // On the caller's stream and with no wait, so that the call can be captured in a CUDA graph.
  auto* stream = static_cast<cudaStream_t>(context.stream());
  scale_kernel<<<blocks, kThreads, 0, stream>>>(x.data<float>(), out.data<float>(), count, static_cast<float>(factor));
  opsmith::check(cudaGetLastError(), "launching scale");
}

}  // namespace

OPSMITH_OP(opsmith::function<scale>("scale", kScaleSignature))
