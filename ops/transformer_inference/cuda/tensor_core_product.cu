// Small-batch products of 16-bit weights and float32 inputs, on tensor cores.
//
// A block takes a few tiles of 8 weight rows, and each of its warps takes slices of 128 columns. The weights go
// straight from memory into the registers of the instruction's B operand, before the kernel that makes the input has
// finished. The A operand has 16 rows: 8 hold the inputs' leading bits and 8 the remainders, so that inputs keep nearly
// all of their precision. With fewer than 8 tokens, several rows share a token, each with its own columns.
#include <algorithm>

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/kernels.cuh"
#include "cuda/product_output.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 8;
constexpr int kSlice = 128;
constexpr int kSpan = kWarps * kSlice;  // the columns that a block covers with one slice a warp
constexpr int kLoads = 4;               // of 16 bytes a lane, for one slice of one tile
constexpr int kProducts = 2 * kLoads;   // tensor core instructions for the same
constexpr int kMostSpans = 4;           // held at once; only a kernel that holds this many is given more
constexpr int kWidestNorm = 4096;       // its weights must fit the shared memory that every GPU has

__device__ __forceinline__ uint4 load_streaming(const void* address, bool valid) {
  uint4 value{};
  if (valid) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address));
  }
  return value;
}

template <class Weight>
__device__ __forceinline__ uint32_t pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<Weight, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to<Weight>(low).bits | uint32_t{round_to<Weight>(high).bits} << 16;
#endif
}

// The A operand for four inputs: leading bits, remainders, leading bits, remainders.
template <class Weight>
__device__ __forceinline__ uint4 split(const Quad& x, float scale) {
  constexpr uint32_t kLeadingBits = std::is_same_v<Weight, Float16> ? 0xffffe000U : 0xffff0000U;
  float leading[4];
  float rest[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const float scaled = x.at[index] * scale;
    leading[index] = __uint_as_float(__float_as_uint(scaled) & kLeadingBits);
    rest[index] = scaled - leading[index];
  }
  return {pack<Weight>(leading[0], leading[1]), pack<Weight>(rest[0], rest[1]), pack<Weight>(leading[2], leading[3]),
          pack<Weight>(rest[2], rest[3])};
}

template <class Weight>
__device__ __forceinline__ void multiply_add(float4& c, const uint4& a, uint32_t b0, uint32_t b1) {
#define OPSMITH_MMA_16(TYPE)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
#define OPSMITH_MMA_8(A0, A1, B)                                                                             \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                                           \
      : "r"(A0), "r"(A1), "r"(B))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Weight, Float16>) {
    OPSMITH_MMA_16("f16");
  } else {
    OPSMITH_MMA_16("bf16");
  }
#else
  // Only float16 gets here: see suits_tensor_cores.
  OPSMITH_MMA_8(a.x, a.y, b0);
  OPSMITH_MMA_8(a.z, a.w, b1);
#endif
#undef OPSMITH_MMA_16
#undef OPSMITH_MMA_8
}

// Which inputs a lane holds: `Tokens` quads of each of its warp's slices, all of one token.
template <int Tokens>
struct InputLayout {
  static constexpr int kRowsPerToken = kTileRows / Tokens;
  static constexpr int kLanesPerToken = 4 * kRowsPerToken;

  int warp = threadIdx.x / kWarpSize;
  int lane = threadIdx.x % kWarpSize;
  int token = lane / kLanesPerToken;
  int turn = lane / 4 % kRowsPerToken;  // quad q feeds instruction q * kRowsPerToken + turn

  __device__ __forceinline__ int column(int span_start, int quad) const {
    const int product = quad * kRowsPerToken + turn;
    return span_start + warp * kSlice + product / 2 * 32 + lane % 4 * 8 + product % 2 * 4;
  }
};

template <int Tokens>
struct Inputs {
  Quad quads[Tokens];
};

// `columns` is 0 for a token past the last.
template <int Tokens, class Element>
__device__ __forceinline__ Inputs<Tokens> load_inputs(const InputLayout<Tokens>& layout, const Element* row,
                                                      int span_start, int columns) {
  Inputs<Tokens> inputs;
#pragma unroll
  for (int quad = 0; quad < Tokens; ++quad) {
    const int column = layout.column(span_start, quad);
    inputs.quads[quad] = load_quad<true>(row + column, columns - column);
  }
  return inputs;
}

struct Moments {
  float mean;
  float scale;
};

// Each warp finds the mean of its own columns and their squares about it; one barrier then joins them without
// cancellation. `first` is the first span, which is the only one up to a width of 1,024.
template <int Spans, int Tokens>
__device__ __forceinline__ Moments row_moments(const InputLayout<Tokens>& layout, const Norm& norm,
                                               const Inputs<Tokens>& first, const float* row, int columns) {
  __shared__ float4 of_warp[Tokens][kWarps];
  constexpr int kLanes = InputLayout<Tokens>::kLanesPerToken;
  const int width = static_cast<int>(norm.width);
  const auto over_spans = [&](auto term) {
    float total = 0;
#pragma unroll
    for (int quad = 0; quad < Tokens; ++quad) total += term(first.quads[quad], layout.column(0, quad));
#pragma unroll 1
    for (int start = kSpan; Spans > 1 && start < width; start += kSpan) {
#pragma unroll 2
      for (int quad = 0; quad < Tokens; ++quad) {
        const int column = layout.column(start, quad);
        total += term(load_quad<true>(row + column, columns - column), column);
      }
    }
    return reduce_lanes(total, Sum{}, 1, kLanes);
  };
  const float count = width / kSpan * kSlice + min(max(width % kSpan - layout.warp * kSlice, 0), kSlice);
  const float sum = over_spans([](const Quad& x, int) { return x.sum(); });
  const float mean = __fdividef(sum, fmaxf(count, 1.0F));
  const float squares =
      over_spans([&](const Quad& x, int column) { return column < width ? x.squares_about(mean, 4) : 0.0F; });
  if (layout.lane % kLanes == 0) of_warp[layout.token][layout.warp] = {sum, mean, squares, count};
  __syncthreads();

  float row_sum = 0;
#pragma unroll
  for (const float4& part : of_warp[layout.token]) row_sum += part.x;
  const float row_mean = __fdividef(row_sum, width);
  float row_squares = 0;
#pragma unroll
  for (const float4& part : of_warp[layout.token])
    row_squares += part.z + part.w * (part.y - row_mean) * (part.y - row_mean);
  return {row_mean, norm.scale(row_squares)};
}

// `affine` holds the norm's weights, then its biases.
template <int Tokens>
__device__ __forceinline__ void normalize(Inputs<Tokens>& inputs, const InputLayout<Tokens>& layout, int span_start,
                                          const Moments& moments, const float* affine, int width) {
#pragma unroll
  for (int quad = 0; quad < Tokens; ++quad) {
    const int column = layout.column(span_start, quad);
    const Quad weight = load_quad<true>(affine + column, width - column);
    const Quad bias = load_quad<true>(affine + width + column, width - column);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      float& x = inputs.quads[quad].at[index];
      x = (x - moments.mean) * moments.scale * weight.at[index] + bias.at[index];
    }
  }
}

// Adds one slice's products to `sums`: two neighbouring rows of each tile, for the lane's row of A.
template <class Weight, int Tokens, int Tiles>
__device__ __forceinline__ void multiply_slice(float2 (&sums)[Tiles], const uint4 (&weights)[Tiles][kLoads],
                                               const Inputs<Tokens>& inputs, const InputLayout<Tokens>& layout) {
  // A power of two brings the row's largest input just under float16's limit, so none overflows or fades.
  float scale = 1;
  float unscale = 1;
  if constexpr (std::is_same_v<Weight, Float16>) {
    float largest = 0;
#pragma unroll
    for (const Quad& x : inputs.quads) {
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.at[0]), fabsf(x.at[1])), fmaxf(fabsf(x.at[2]), fabsf(x.at[3]))));
    }
    const int exponent = max(__float_as_int(reduce_lanes(largest, Max{}, 1, 4)) >> 23, 15) - 14;
    scale = __int_as_float((254 - exponent) << 23);
    unscale = __int_as_float(exponent << 23);
  }

  constexpr int kTurns = InputLayout<Tokens>::kRowsPerToken;
  float4 products[Tiles] = {};
#pragma unroll
  for (int quad = 0; quad < Tokens; ++quad) {
    const uint4 operand = split<Weight>(inputs.quads[quad], scale);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const uint4 a = turn == layout.turn ? operand : uint4{};
      const int product = quad * kTurns + turn;
      static_assert(Tokens * kTurns == kProducts);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const uint4& b = weights[tile][product / 2];
        multiply_add<Weight>(products[tile], a, product % 2 == 0 ? b.x : b.z, product % 2 == 0 ? b.y : b.w);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    sums[tile].x += (products[tile].x + products[tile].z) * unscale;
    sums[tile].y += (products[tile].y + products[tile].w) * unscale;
  }
}

// Holds `Tiles` tiles by `Spans` spans of weights at once, and takes `Tokens` tokens at a time. Two blocks fit a
// multiprocessor: one that computes, and the next kernel's, which loads.
template <class Weight, int Tokens, int Tiles, int Spans>
__global__ void __launch_bounds__(kThreads, 2)
    tensor_core_product(const __grid_constant__ Product job, int block_rows) {
  extern __shared__ __align__(16) float affine[];
  __shared__ __align__(8) float partial[kWarps][Tokens][Tiles * kTileRows];
  let_next_kernel_start();

  const InputLayout<Tokens> layout;
  const int columns = static_cast<int>(job.linear.columns);
  const int first_row = blockIdx.x * block_rows;
  const int rows = min(block_rows, static_cast<int>(job.linear.rows) - first_row);

  uint4 weights[Spans][Tiles][kLoads];
  const auto load_weights = [&](int start) {
    const int row = layout.lane / 4;
    const int column = start + layout.warp * kSlice + layout.lane % 4 * 8;
    const Weight* from = job.linear.weight.as<Weight>() + int64_t{first_row + row} * columns + column;
#pragma unroll
    for (int span = 0; span < Spans; ++span) {
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const int offset = span * kSpan + load * 32;
          weights[span][tile][load] = load_streaming(from + int64_t{tile * kTileRows} * columns + offset,
                                                     row + tile * kTileRows < rows && column + offset < columns);
        }
      }
    }
  };
  load_weights(0);
  if (job.norm.weight) {
    for (int column = threadIdx.x * 4; column < columns; column += kThreads * 4) {
      const Quad weight = load_quad<true>(job.norm.weight, column, 4);
      const Quad bias = load_quad<true>(job.norm.bias, column, 4);
      store_quad<true>({affine}, column, 4, weight);
      store_quad<true>({affine}, columns + column, 4, bias);
    }
  }
  ProductOutput output(job, layout.lane < rows && layout.warp < Tokens ? first_row + layout.lane : job.linear.rows);
  wait_for_earlier_kernels();

  // Only the widest kernel is given more tokens than it takes at a time.
  const int tokens = Tokens == kTileRows ? static_cast<int>(job.tokens) : 1;
  for (int first_token = 0; first_token < tokens; first_token += Tokens) {
    const int token = first_token + layout.token;
    const int readable = token < job.tokens ? columns : 0;
    const Floats row = job.x + int64_t{token} * columns;
    // As many spans of input as registers allow are fetched together.
    constexpr int kFetched = Tokens * Spans <= kTileRows ? Spans : kTileRows / Tokens;
    Inputs<Tokens> inputs[kFetched];
    const auto fetch = [&](int start) {
      with_element(row.type, [&](auto element) {
#pragma unroll
        for (int span = 0; span < kFetched; ++span)
          inputs[span] = load_inputs(layout, row.as<decltype(element)>(), start + span * kSpan, readable);
      });
    };
    fetch(0);
    output.select_token(job, first_token + layout.warp);
    Moments moments{};
    if (job.norm.weight) moments = row_moments<Spans>(layout, job.norm, inputs[0], row.as<float>(), readable);

    float2 sums[Tiles] = {};
    const bool all_held = Spans < kMostSpans || columns <= Spans * kSpan;
    for (int start = 0; start < (all_held ? 1 : columns); start += Spans * kSpan) {
      if (!all_held && (start > 0 || first_token > 0)) load_weights(start);
#pragma unroll
      for (int span = 0; span < Spans; ++span) {
        const int span_start = start + span * kSpan;
        if (span % kFetched == 0 && span_start > 0) fetch(span_start);
        if (job.norm.weight) normalize(inputs[span % kFetched], layout, span_start, moments, affine, columns);
        multiply_slice<Weight>(sums, weights[span], inputs[span % kFetched], layout);
      }
    }

#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const float2 sum{reduce_lanes(sums[tile].x, Sum{}, 4, layout.kLanesPerToken),
                       reduce_lanes(sums[tile].y, Sum{}, 4, layout.kLanesPerToken)};
      float* to = &partial[layout.warp][layout.token][tile * kTileRows + layout.lane % 4 * 2];
      if (layout.turn == 0) *reinterpret_cast<float2*>(to) = sum;
    }
    __syncthreads();
    if (output.owned()) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += partial[warp][layout.warp][layout.lane];
      output.store(job, sum);
    }
    if (first_token + Tokens < tokens) __syncthreads();
  }
}

// The fewest rows a block that still give each multiprocessor at most one block.
template <class Weight, int Tokens, int Tiles, int Spans>
void launch_shape(const Launcher& launcher, const Product& job) {
  const int64_t tiles = ceil_div<int64_t>(job.linear.rows, int64_t{kTileRows} * launcher.multiprocessors);
  const int64_t block_rows = kTileRows * std::min<int64_t>(tiles, Tiles);
  const Grid grid{static_cast<unsigned>(ceil_div(job.linear.rows, block_rows)), kThreads,
                  static_cast<unsigned>(2 * job.norm.width * sizeof(float))};
  launcher.overlapped(tensor_core_product<Weight, Tokens, Tiles, Spans>, grid, job, static_cast<int>(block_rows));
}

template <class Weight, int Tokens>
void launch_tokens(const Launcher& launcher, const Product& job) {
  if (job.linear.columns <= kSpan) return launch_shape<Weight, Tokens, 4, 1>(launcher, job);
  if (job.linear.columns <= 2 * kSpan) return launch_shape<Weight, Tokens, 2, 2>(launcher, job);
  launch_shape<Weight, Tokens, 1, kMostSpans>(launcher, job);
}

template <class Weight>
void launch_typed(const Launcher& launcher, const Product& job) {
  if (job.tokens == 1) return launch_tokens<Weight, 1>(launcher, job);
  if (job.tokens <= 4) return launch_tokens<Weight, 4>(launcher, job);
  launch_tokens<Weight, 8>(launcher, job);
}

}  // namespace

bool suits_tensor_cores(const Launcher& launcher, const Product& job) {
  const Floats weight = job.linear.weight;
  return (weight.type == Type::kFloat16 || (weight.type == Type::kBfloat16 && launcher.architecture >= 80)) &&
         job.linear.columns % 8 == 0 && weight.aligned_to(8) && job.x.aligned_to(4) && job.norm.width <= kWidestNorm &&
         job.norm.weight.aligned_to(4) && job.norm.bias.aligned_to(4);
}

void launch_tensor_core_product(const Launcher& launcher, const Product& job) {
  if (job.linear.weight.type == Type::kFloat16) return launch_typed<Float16>(launcher, job);
  launch_typed<Bfloat16>(launcher, job);
}

}  // namespace opsmith::inference
