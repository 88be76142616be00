#include "common/check.cuh"
#include "language.hpp"

namespace opsmith {
namespace {

__global__ void invert_root(float* x) { *x = rsqrtf(*x); }

int64_t run(const Context& context, const Tensor& x) {
  invert_root<<<1, 1, 0, static_cast<cudaStream_t>(context.stream())>>>(x.data<float>());
  check(cudaGetLastError(), "launching a kernel");
  return use_the_library(x);
}

}  // namespace
}  // namespace opsmith

OPSMITH_OP(opsmith::function<opsmith::run>("run", "(Tensor! x) -> int"))
