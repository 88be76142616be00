#include "backend.hpp"
#include "common/check.cuh"
#include "common/quant/octets.cuh"
#include "common/warp.cuh"

namespace opsmith::quant {
namespace {

constexpr int kTurns = 8;
constexpr int kPerBlock = kTurns * kThreads * kOctet;

template <class Element>
__device__ __forceinline__ int32_t largest_in_whole_block(const Element* from) {
  Packet<Element, kOctet> packets[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn)
    packets[turn] = Packet<Element, kOctet>::load(from + (turn * kThreads + threadIdx.x) * kOctet);
  // Adding zero times itself makes an infinity NaN, and fmaxf passes over a NaN.
  float largest = 0;
#pragma unroll
  for (const auto& packet : packets) {
#pragma unroll
    for (int place = 0; place < kOctet; ++place)
      largest = fmaxf(largest, fabsf(fmaf(packet[place], 0.0F, packet[place])));
  }
  return reinterpret_bits<int32_t>(largest);
}

// Division keeps the order of magnitudes, so each block may divide before they are compared.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    raise_tensor_scale(const __grid_constant__ Values values, int32_t* scale_bits) {
  const int64_t begin = int64_t{blockIdx.x} * kPerBlock;
  const int64_t end = min(begin + kPerBlock, values.count);
  const Element* x = values.array.as<Element>();
  int32_t largest = 0;
  if (end - begin == kPerBlock && values.layout.is_flat() && lies_on(x, 16)) {
    largest = largest_in_whole_block(x + begin);
  } else {
    for (int64_t index = begin + threadIdx.x; index < end; index += kThreads) {
      largest = max(largest, finite_magnitude_bits(widen(x[values.layout.offset(index)])));
    }
  }
  largest = reduce_block(largest, Max{});
  if (threadIdx.x == 0)
    atomicMax(scale_bits, reinterpret_bits<int32_t>(reinterpret_bits<float>(largest) / kLargestTwoLevel));
}

}  // namespace

void write_tensor_scale(const Context& context, const Values& values, float* tensor_scale) {
  auto* stream = static_cast<cudaStream_t>(context.stream());
  check(cudaMemsetAsync(tensor_scale, 0, sizeof(float), stream), "clearing the tensor's scale");
  if (values.count == 0) return;
  const Type type = values.array.type;
  const auto kernel = type == Type::kFloat32   ? raise_tensor_scale<float>
                      : type == Type::kFloat16 ? raise_tensor_scale<Float16>
                                               : raise_tensor_scale<Bfloat16>;
  kernel<<<static_cast<unsigned>(ceil_div<int64_t>(values.count, kPerBlock)), kThreads, 0, stream>>>(
      values, reinterpret_cast<int32_t*>(tensor_scale));
  check(cudaGetLastError(), "launching the search for the tensor's scale");
}

}  // namespace opsmith::quant
