// LAMB (see lamb.hpp) in three kernels: the moments, with each block's sums of squares; the trust ratio, by one block;
// and the parameter. No addition is atomic, so a step repeats bit for bit. A block takes kChunk elements at a time, and
// a thread four of them where the arrays allow.
#include "backend.hpp"
#include "common/check.cuh"
#include "common/warp.cuh"
#include "cuda/batch.cuh"
#include "cuda/fetched.cuh"
#include "cuda/squares.cuh"

namespace opsmith::optimizer {
namespace {

constexpr int kBlocksPerMultiprocessor = 4;

struct Arrays {
  Floats of[kRoles];
  Layouts layouts;
  int64_t count;
  int weights;    // the role that is stepped
  bool in_quads;  // every array is flat, and aligned to a quad
};

// Count elements of each array, from an index on. More than one are always of flat arrays.
template <int Count>
struct Elements {
  using Values = float[Count];

  const Arrays& arrays;
  int64_t index;

  __device__ __forceinline__ int64_t offset(int role) const {
    return Count > 1 ? index : arrays.layouts.of[role].offset(index);
  }

  // All the loads are in flight before the first is used.
  template <int Roles>
  __device__ __forceinline__ void read(const int (&roles)[Roles], Values (&values)[Roles]) const {
    Fetched<Count> fetched[Roles];
#pragma unroll
    for (int at = 0; at < Roles; ++at) fetched[at].fetch(arrays.of[roles[at]], offset(roles[at]));
#pragma unroll
    for (int at = 0; at < Roles; ++at) fetched[at].widen_into(values[at], arrays.of[roles[at]].type);
  }

  __device__ __forceinline__ void write(int role, const Values& values) const {
    Fetched<Count>::put(arrays.of[role], offset(role), values);
  }
};

// Calls body(Elements) for this thread's share of a chunk.
template <class Body>
__device__ __forceinline__ void for_own_elements(const Arrays& arrays, int64_t chunk, Body body) {
  const int64_t begin = chunk * kChunk;
  const int length = static_cast<int>(min(arrays.count - begin, int64_t{kChunk}));
  const int in_quads = arrays.in_quads ? length / kQuad * kQuad : 0;
#pragma unroll 1
  for (int at = threadIdx.x * kQuad; at < in_quads; at += kThreads * kQuad) body(Elements<kQuad>{arrays, begin + at});
#pragma unroll 1
  for (int at = in_quads + threadIdx.x; at < length; at += kThreads) body(Elements<1>{arrays, begin + at});
}

template <int Count>
__device__ __forceinline__ void update_moments(const Lamb& lamb, const Elements<Count>& elements, double& param_squares,
                                               double& direction_squares) {
  float values[4][Count];
  elements.read({elements.arrays.weights, kFirst, kSecond, kGrad}, values);
  float directions[Count];
#pragma unroll
  for (int lane = 0; lane < Count; ++lane) {
    lamb.update_moments(values[3][lane], values[1][lane], values[2][lane]);
    directions[lane] = lamb.direction(values[0][lane], values[1][lane], values[2][lane]);
  }
  elements.write(kFirst, values[1]);
  elements.write(kSecond, values[2]);
  param_squares += sum_of_squares(values[0]);
  direction_squares += sum_of_squares(directions);
}

template <int Count>
__device__ __forceinline__ void update_param(const Lamb& lamb, const Elements<Count>& elements, float ratio) {
  const int weights = elements.arrays.weights;
  float values[3][Count];
  elements.read({weights, kFirst, kSecond}, values);
#pragma unroll
  for (int lane = 0; lane < Count; ++lane) {
    values[0][lane] = lamb.stepped(values[0][lane], values[1][lane], values[2][lane], ratio);
  }
  elements.write(kParam, values[0]);
  if (weights == kMaster) elements.write(kMaster, values[0]);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    lamb_moments(const __grid_constant__ Lamb lamb, const __grid_constant__ Arrays arrays, double* sums) {
  double param_squares = 0;
  double direction_squares = 0;
  for (int64_t chunk = blockIdx.x; chunk * kChunk < arrays.count; chunk += gridDim.x) {
    for_own_elements(arrays, chunk,
                     [&](const auto& elements) { update_moments(lamb, elements, param_squares, direction_squares); });
  }
  param_squares = reduce_block(param_squares, Sum{});
  direction_squares = reduce_block(direction_squares, Sum{});
  if (threadIdx.x != 0) return;
  sums[blockIdx.x] = param_squares;
  sums[kSumCount + blockIdx.x] = direction_squares;
}

__global__ void __launch_bounds__(kSumCount)
    lamb_ratio(const __grid_constant__ Lamb lamb, const double* sums, int count, float* ratio) {
  const bool has_sum = threadIdx.x < count;
  const double param_squares = reduce_block(has_sum ? sums[threadIdx.x] : 0.0, Sum{});
  const double direction_squares = reduce_block(has_sum ? sums[kSumCount + threadIdx.x] : 0.0, Sum{});
  if (threadIdx.x == 0) *ratio = lamb.trust_ratio(param_squares, direction_squares);
}

// From the last chunk to the first, since the last are still in the L2 cache.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    lamb_param(const __grid_constant__ Lamb lamb, const __grid_constant__ Arrays arrays, const float* ratio) {
  const float trust = *ratio;
  for_own_elements(arrays, gridDim.x - 1 - blockIdx.x,
                   [&](const auto& elements) { update_param(lamb, elements, trust); });
}

}  // namespace

void step_lamb(const Context& context, const Lamb& lamb, const Slot& slot, double* sums, float* ratio) {
  Arrays arrays;
  if (slot.layouts) arrays.layouts = *slot.layouts;
  arrays.count = slot.count;
  arrays.weights = slot.weights();
  arrays.in_quads = !slot.layouts;
  for (int role = 0; role < kRoles; ++role) {
    arrays.of[role] = slot.arrays[role];
    if (!slot.arrays[role].aligned_to(kQuad)) arrays.in_quads = false;
  }
  int multiprocessors = 0;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, context.device().index),
        "querying the GPU");
  auto* stream = static_cast<cudaStream_t>(context.stream());
  const auto chunks = static_cast<int>(ceil_div<int64_t>(slot.count, kChunk));
  const int blocks = std::min({chunks, kBlocksPerMultiprocessor * multiprocessors, kSumCount});
  if (chunks > 0) lamb_moments<<<blocks, kThreads, 0, stream>>>(lamb, arrays, sums);
  lamb_ratio<<<1, kSumCount, 0, stream>>>(lamb, sums, blocks, ratio);
  if (chunks > 0) lamb_param<<<chunks, kThreads, 0, stream>>>(lamb, arrays, ratio);
  check(cudaGetLastError(), "launching LAMB");
}

}  // namespace opsmith::optimizer
