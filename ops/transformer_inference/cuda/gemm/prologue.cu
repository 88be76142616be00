// A GEMM's prologue: norms each token's inputs and turns them into the 16-bit numbers that tensor cores take.
//
// A block takes a token, or gathers a slot's, and a thread 8 neighbouring columns at a time. Unless they are a float16
// model's and fit its range, float16 inputs are scaled by a power of two for each token, so that none overflows. The
// epilogue undoes that.
#include "common/warp.cuh"
#include "cuda/gemm/problem.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference::gemm {
namespace {

constexpr int kMaxThreads = 512;
// Where sums are staged in float16, the inputs stay this far under its limit, which is below 16. A sum then fits unless
// the magnitudes of its row's weights add up to over 4,094.
constexpr float kSumHeadroom = 0x1p11F;

struct Octet {
  Quad halves[2];

  // Zeros if there are no such floats, or past their end.
  __device__ __forceinline__ Octet(Floats from, int column, int columns)
      : halves{load_quad<true>(from, column, from ? columns - column : 0),
               load_quad<true>(from, column + 4, from ? columns - column : 0)} {}

  __device__ __forceinline__ float& operator[](int index) { return halves[index / 4].at[index % 4]; }
};

template <class Operand>
__device__ __forceinline__ void store_octet(const Problem& problem, int column, Octet x, float scale) {
  Operand* to = problem.inputs.as<Operand>() + int64_t{blockIdx.x} * problem.input_pitch + column;
  const auto store = [&](int part, const uint4& pairs) {
    *reinterpret_cast<uint4*>(to + int64_t{part} * problem.shape.tokens * problem.input_pitch) = pairs;
  };
  if (problem.shape.input_parts == 1) {
    const auto pair = [&](int first) { return pack<Operand>(x[first] * scale, x[first + 1] * scale); };
    return store(0, {pair(0), pair(2), pair(4), pair(6)});
  }
  const uint4 low = split<Operand>(x.halves[0], scale);
  const uint4 high = split<Operand>(x.halves[1], scale);
  store(0, {low.x, low.z, high.x, high.z});
  store(1, {low.y, low.w, high.y, high.w});
}

__global__ void __launch_bounds__(kMaxThreads) prologue(const __grid_constant__ Problem problem) {
  let_next_kernel_start();
  const Norm& norm = problem.job.norm;
  const auto columns = static_cast<int>(problem.job.matrices.columns());
  const int own = threadIdx.x * 8;
  const Octet own_weight(norm.weight, own, columns);
  const Octet own_bias(norm.bias, own, columns);
  wait_for_earlier_kernels();
  // Slots past the last expert's may hold anything.
  const int32_t* slot_tokens = problem.grouping.slot_tokens;
  const unsigned token =
      slot_tokens == nullptr ? blockIdx.x : std::min<unsigned>(slot_tokens[blockIdx.x], problem.grouping.x_rows - 1);
  const Floats row = problem.job.x + int64_t{token} * columns;

  // The first octet stays in registers. Those of a longer row are read again in each pass.
  const Octet own_x(row, own, columns);
  const auto for_each_octet = [&](int end, auto body) {
#pragma unroll 1
    for (int column = own; column < end; column += blockDim.x * 8)
      body(column, column == own ? own_x : Octet(row, column, columns));
  };
  float mean = 0;
  float factor = 1;
  if (norm.centres()) {
    for_each_octet(columns, [&](int, Octet x) { mean += x.halves[0].sum() + x.halves[1].sum(); });
    mean = norm.mean_of(reduce_block(mean, Sum{}));
  }
  if (norm.weight) {
    float squares = 0;
    for_each_octet(columns, [&](int, Octet x) {
#pragma unroll
      for (int index = 0; index < 8; ++index) squares += (x[index] - mean) * (x[index] - mean);
    });
    factor = norm.scale(reduce_block(squares, Sum{}));
  }
  const auto normed = [&](int column, Octet x) {
    if (!norm.weight) return x;
    Octet weight = column == own ? own_weight : Octet(norm.weight, column, columns);
    Octet bias = column == own ? own_bias : Octet(norm.bias, column, columns);
#pragma unroll
    for (int index = 0; index < 8; ++index)
      x[index] = (x[index] - mean) * factor * (norm.offset + weight[index]) + bias[index];
    return x;
  };

  if (problem.inputs.type == Type::kBfloat16) {
    return for_each_octet(problem.input_pitch,
                          [&](int column, Octet x) { store_octet<Bfloat16>(problem, column, normed(column, x), 1); });
  }
  Float16Range range;
  if (problem.unscales != nullptr) {
    float largest = 0;
    for_each_octet(columns, [&](int column, Octet x) {
      x = normed(column, x);
      largest = fmaxf(largest, fmaxf(x.halves[0].largest_magnitude(), x.halves[1].largest_magnitude()));
    });
    const float headroom = problem.staged_type() == Type::kFloat16 ? kSumHeadroom : 1.0F;
    range = Float16Range::for_magnitude(headroom * reduce_block(largest, Max{}));
    if (threadIdx.x == 0) problem.unscales[blockIdx.x] = range.unscale;
  }
  for_each_octet(problem.input_pitch,
                 [&](int column, Octet x) { store_octet<Float16>(problem, column, normed(column, x), range.scale); });
}

}  // namespace

void launch_prologue(const Launcher& launcher, const Problem& problem) {
  const int threads = std::min(ceil_div(problem.input_pitch, 8 * kWarpSize) * kWarpSize, kMaxThreads);
  // It asks for shared memory as the GEMM does, so that the two can share a multiprocessor.
  const Grid grid{.blocks = static_cast<unsigned>(problem.shape.tokens),
                  .threads = static_cast<unsigned>(threads),
                  .shared_percent = 100};
  launcher.overlapped(prologue, grid, problem);
}

}  // namespace opsmith::inference::gemm
