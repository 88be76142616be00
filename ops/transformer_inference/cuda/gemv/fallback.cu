// The GEMV for sizes and addresses that do not allow 16-byte copies, in float32 arithmetic. It is slow: a warp takes
// one output of a few tokens, and reads a weight at a time.
#include "cuda/gemv/problem.cuh"

namespace opsmith::inference::gemv {
namespace {

constexpr int kWarps = 8;
constexpr int kTokens = 4;

__device__ __forceinline__ float constant_at(const Floats& constants, int index, float otherwise) {
  return constants ? constants.get(index) : otherwise;
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    fallback(const __grid_constant__ Matrices matrices, const __grid_constant__ Prologue prologue,
             const __grid_constant__ Epilogue epilogue, int64_t tokens) {
  __shared__ Moments moments[kTokens];
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int output = blockIdx.x * kWarps + warp;
  int part = 0;
  int64_t row = min(output, epilogue.count - 1);
  for (; row >= matrices.parts[part].rows; ++part) row -= matrices.parts[part].rows;

  for (int64_t first = int64_t{blockIdx.y} * kTokens; first < tokens; first += int64_t{gridDim.y} * kTokens) {
    const auto x_of = [&](int token) { return prologue.x + min(first + token, tokens - 1) * prologue.columns; };
    __syncthreads();
    if (warp < kTokens) {
      MomentSums sums = prologue.norm.centres() ? MomentSums(x_of(warp), prologue.columns) : MomentSums();
      for (int column = lane; prologue.norm.weight && column < prologue.columns; column += kWarpSize)
        sums.add({x_of(warp)[column]}, 1);
      const Moments own = prologue.norm.weight ? sums.of_warp(prologue.norm) : Moments{0, 1};
      if (lane == 0) moments[warp] = own;
    }
    __syncthreads();

    Quad sums[2] = {};
#pragma unroll 1
    for (int half = 0; half <= epilogue.gated; ++half) {
      const Linear& linear = matrices.parts[part + half];
      float products[kTokens] = {};
#pragma unroll 1
      for (int column = lane; column < prologue.columns; column += kWarpSize) {
        const float weight = linear.at(row, column);
        const float gain = prologue.norm.offset + constant_at(prologue.norm.weight, column, 1);
        const float shift = constant_at(prologue.norm.bias, column, 0);
#pragma unroll
        for (int token = 0; token < kTokens; ++token)
          products[token] +=
              weight * ((x_of(token)[column] - moments[token].mean) * moments[token].scale * gain + shift);
      }
      const float sum = sum_one_each(products) + constant_at(linear.bias, row, 0);
      (half == 0 ? sums[0].at[0] : sums[1].at[0]) = sum;
    }
    const int64_t token = first + lane / (kWarpSize / kTokens);
    if (lane % (kWarpSize / kTokens) == 0 && token < tokens && output < epilogue.count)
      epilogue.store(token * epilogue.count + output, 1, epilogue.apply(sums, {}));
  }
}

}  // namespace

void launch_fallback(const Launcher& launcher, const Matrices& matrices, const Prologue& prologue,
                     const Epilogue& epilogue, int64_t tokens) {
  constexpr int64_t kMaxGridHeight = 65535;
  Epilogue single = epilogue;
  single.vectorised = false;
  const dim3 blocks(ceil_div(epilogue.count, kWarps), std::min(ceil_div<int64_t>(tokens, kTokens), kMaxGridHeight));
  launcher.launch(fallback, {blocks, kWarps * kWarpSize}, matrices, prologue, single, tokens);
}

}  // namespace opsmith::inference::gemv
