// GEMV for small 16-bit matrices, on tensor cores. The whole matrix is preloaded into the GPU's registers while the
// kernel before still runs (programmatic dependent launch, from sm_90 on).
//
// A block takes a few tiles of 8 weight rows, and each of its warps takes slices of 128 columns. The weights go
// straight from memory into the registers of the instruction's B operand. The A operand has 16 rows: 8 hold the inputs'
// leading bits and 8 the remainders, so that inputs keep nearly all of their precision. With fewer than 8 tokens,
// several rows share a token, each with its own columns.
#include <algorithm>

#include "common/packets.cuh"
#include "common/warp.cuh"
#include "cuda/gemv/epilogue.cuh"
#include "cuda/gemv/gemv.cuh"
#include "cuda/row_moments.cuh"
#include "cuda/split_operands.cuh"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 8;
constexpr int kSlice = 128;
constexpr int kSpan = kWarps * kSlice;          // the columns that a block covers with one slice a warp
constexpr int kLoads = 4;                       // of 16 bytes a lane, for one slice of one tile
constexpr int kProducts = 2 * kLoads;           // tensor core instructions for the same
constexpr int kMaxSpans = 4;                    // held at once
constexpr int kWidestNorm = kMaxSpans * kSpan;  // its weights also fit the shared memory that every GPU has

// Which inputs a lane holds: `Tokens` quads of each of its warp's slices, all of one token.
template <int Tokens>
struct InputLayout {
  static constexpr int kRowsPerToken = kTileRows / Tokens;
  static constexpr int kLanesPerToken = 4 * kRowsPerToken;

  int warp = threadIdx.x / kWarpSize;
  int lane = threadIdx.x % kWarpSize;
  int token = lane / kLanesPerToken;
  int share = lane / 4 % kRowsPerToken;  // quad q feeds instruction q * kRowsPerToken + share

  int first_column = warp * kSlice + lane % 4 * 8 + columns_before(share);

  // Where an instruction's four columns lie among the lane's weights, which are 8 of every 32.
  __device__ __forceinline__ static constexpr int columns_before(int product) {
    return product / 2 * 32 + product % 2 * 4;
  }
  __device__ __forceinline__ static constexpr int offset(int quad) { return columns_before(quad * kRowsPerToken); }
};

// A lane's inputs for `Spans` spans from `start` on. Past the row's end they are zero.
template <int Tokens, int Spans>
struct Inputs {
  static constexpr int kQuads = Spans * Tokens;
  int first;  // column
  int rest;   // of the row, from there
  Quad quads[kQuads];

  __device__ __forceinline__ static constexpr int offset(int quad) {
    return quad / Tokens * kSpan + InputLayout<Tokens>::offset(quad % Tokens);
  }

  __device__ __forceinline__ Inputs(const InputLayout<Tokens>& layout, const float* row, int start, int columns)
      : first(start + layout.first_column), rest(columns - first) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      quads[quad] = load_quad_if(offset(quad) < rest, row + first + offset(quad));
  }

  __device__ __forceinline__ void add_to(MomentSums& sums) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) sums.add(quads[quad], offset(quad) < rest ? 4 : 0);
  }

  __device__ __forceinline__ void normalize(const Moments& moments, const float* weights, const float* biases) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      moments.normalize(quads[quad], load_quad<true>(weights + first + offset(quad), 4),
                        load_quad<true>(biases + first + offset(quad), 4));
    }
  }
};

// Adds one slice's products to `sums`: two neighbouring rows of each tile, for the lane's row of A.
template <class Weight, int Tokens, int Tiles>
__device__ __forceinline__ void multiply_slice(float (&sums)[2 * Tiles], const uint4 (&weights)[Tiles][kLoads],
                                               const Quad* inputs, const InputLayout<Tokens>& layout) {
  Float16Range range;
  if constexpr (std::is_same_v<Weight, Float16>) {
    float largest = 0;
#pragma unroll
    for (int quad = 0; quad < Tokens; ++quad) {
      largest = fmaxf(largest, inputs[quad].largest_magnitude());
    }
    range = Float16Range::for_magnitude(reduce_lanes(largest, Max{}, 1, 4));
  }

  constexpr int kShares = InputLayout<Tokens>::kRowsPerToken;
  float4 products[Tiles] = {};
#pragma unroll
  for (int quad = 0; quad < Tokens; ++quad) {
    const uint4 operand = split<Weight>(inputs[quad], range.scale);
#pragma unroll
    for (int share = 0; share < kShares; ++share) {
      const uint4 a = share == layout.share ? operand : uint4{};
      const int product = quad * kShares + share;
      static_assert(Tokens * kShares == kProducts);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const uint4& b = weights[tile][product / 2];
        multiply_add<Weight>(products[tile], a, product % 2 == 0 ? b.x : b.z, product % 2 == 0 ? b.y : b.w);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    sums[2 * tile] += (products[tile].x + products[tile].z) * range.unscale;
    sums[2 * tile + 1] += (products[tile].y + products[tile].w) * range.unscale;
  }
}

// Adds up the rows of A that belong to the lane's token, and stores one sum for each weight row.
template <int Tokens, int Count>
__device__ __forceinline__ void store_sums(const float (&sums)[Count], const InputLayout<Tokens>& layout, float* to) {
  constexpr int kShares = InputLayout<Tokens>::kRowsPerToken;
  constexpr int kTogether = std::min(Count, kShares);
#pragma unroll
  for (int first = 0; first < Count; first += kTogether) {
    float some[kTogether];
#pragma unroll
    for (int index = 0; index < kTogether; ++index) some[index] = sums[first + index];
    const float sum = sum_one_each(some, 4, 4 * kShares);
    const int which = first + layout.share / (kShares / kTogether);
    if (layout.share % (kShares / kTogether) == 0) to[which / 2 * kTileRows + layout.lane % 4 * 2 + which % 2] = sum;
  }
}

enum class Kind {
  kPlain,
  kNormed,
  kLong,  // rows of more columns than a block holds at once
};

// Holds `Tiles` tiles by `Spans` spans of weights at once, for up to `Tokens` tokens. Two blocks fit a
// multiprocessor: one that computes, and the next kernel's, which loads.
template <class Weight, int Tokens, int Tiles, int Spans, Kind Does>
__global__ void __launch_bounds__(kThreads, 2) preloaded_gemv(const __grid_constant__ Product job, int block_rows) {
  extern __shared__ __align__(16) float affine[];  // the norm's weights, then its biases, each padded with zeros
  __shared__ float partial[kWarps][Tokens][Tiles * kTileRows + 1];  // padded against bank conflicts
  __shared__ __align__(16) float2 moment_parts[Tokens][kWarps];
  let_next_kernel_start();

  const InputLayout<Tokens> layout;
  const int columns = static_cast<int>(job.linear.columns);
  // Neighbouring blocks take the same rows for other tokens, and so find them in the cache.
  const int token_groups = Tokens == kTileRows ? ceil_div<int>(job.tokens, Tokens) : 1;
  const int first_token = blockIdx.x % token_groups * Tokens;
  const int first_row = blockIdx.x / token_groups * block_rows;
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
          weights[span][tile][load] = load_streaming<uint4>(row + tile * kTileRows < rows && column + offset < columns,
                                                            from + int64_t{tile * kTileRows} * columns + offset);
        }
      }
    }
  };
  load_weights(0);
  if constexpr (Does == Kind::kNormed) {
    for (int column = threadIdx.x * 4; column < Spans * kSpan; column += kThreads * 4) {
      const Quad weight = load_quad<true>(job.norm.weight, column, columns - column);
      const Quad bias = load_quad<true>(job.norm.bias, column, columns - column);
      store_quad<true>({affine}, column, 4, weight);
      store_quad<true>({affine}, Spans * kSpan + column, 4, bias);
    }
  }
  GemvEpilogue output(job, layout.lane < rows && layout.warp < Tokens ? first_row + layout.lane : job.linear.rows);
  const float* row = job.x + int64_t{min(first_token + layout.token, static_cast<int>(job.tokens) - 1)} * columns;
  wait_for_earlier_kernels();

  // As many spans of input as registers allow are fetched together.
  constexpr int kFetched = std::min(Spans, kTileRows / Tokens);
  using Fetched = Inputs<Tokens, kFetched>;
  Fetched inputs(layout, row, 0, columns);
  output.select_token(job, first_token + layout.warp);
  Moments moments{};
  if constexpr (Does == Kind::kNormed) {
    MomentSums moment_sums(row, columns);
    inputs.add_to(moment_sums);
#pragma unroll 1
    for (int span = kFetched; span < Spans; ++span) {
#pragma unroll 2
      for (int quad = 0; quad < Tokens; ++quad) {
        const int column = span * kSpan + layout.first_column + layout.offset(quad);
        moment_sums.add(load_quad_if(column < columns, row + column), columns - column);
      }
    }
    moment_sums.share(moment_parts[layout.token][layout.warp], layout.kLanesPerToken);
    __syncthreads();
    moments = moment_sums.join(moment_parts[layout.token], job.norm);
  }

  float sums[2 * Tiles] = {};
  for (int start = 0;;) {
#pragma unroll
    for (int span = 0; span < Spans; span += kFetched) {
      if (span > 0) inputs = Fetched(layout, row, start + span * kSpan, columns);
      if constexpr (Does == Kind::kNormed) inputs.normalize(moments, affine, affine + Spans * kSpan);
#pragma unroll
      for (int part = 0; part < kFetched; ++part)
        multiply_slice<Weight, Tokens, Tiles>(sums, weights[span + part], inputs.quads + part * Tokens, layout);
    }
    start += Spans * kSpan;
    if (Does != Kind::kLong || start >= columns) break;
    load_weights(start);
    inputs = Fetched(layout, row, start, columns);
  }

  store_sums(sums, layout, partial[layout.warp][layout.token]);
  __syncthreads();
  if (!output.owned()) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += partial[warp][layout.warp][layout.lane];
  output.store(job, sum);
}

// The fewest rows a block that still give each multiprocessor at most one block.
template <class Weight, int Tokens, int Tiles, int Spans, Kind Does>
void launch_shape(const Launcher& launcher, const Product& job) {
  const int64_t tiles = ceil_div<int64_t>(job.linear.rows, int64_t{kTileRows} * launcher.gpu.multiprocessors);
  const int64_t block_rows = kTileRows * std::min<int64_t>(tiles, Tiles);
  const Grid grid{static_cast<unsigned>(ceil_div(job.linear.rows, block_rows) * ceil_div<int64_t>(job.tokens, Tokens)),
                  kThreads, Does == Kind::kNormed ? 2 * Spans * kSpan * sizeof(float) : 0};
  launcher.overlapped(preloaded_gemv<Weight, Tokens, Tiles, Spans, Does>, grid, job, static_cast<int>(block_rows));
}

template <class Weight, int Tokens>
void launch_tokens(const Launcher& launcher, const Product& job) {
  const int64_t spans = ceil_div<int64_t>(job.linear.columns, kSpan);
  if (job.norm.weight) {
    if (spans == 1) return launch_shape<Weight, Tokens, 4, 1, Kind::kNormed>(launcher, job);
    if (spans == 2) return launch_shape<Weight, Tokens, 2, 2, Kind::kNormed>(launcher, job);
    return launch_shape<Weight, Tokens, 1, kMaxSpans, Kind::kNormed>(launcher, job);
  }
  const bool few_rows = job.linear.rows <= int64_t{kTileRows} * launcher.gpu.multiprocessors;
  if (spans == 1 && few_rows) return launch_shape<Weight, Tokens, 1, 1, Kind::kPlain>(launcher, job);
  if (spans == 1) return launch_shape<Weight, Tokens, 4, 1, Kind::kPlain>(launcher, job);
  if (spans == 2) return launch_shape<Weight, Tokens, 2, 2, Kind::kPlain>(launcher, job);
  if (spans <= kMaxSpans) return launch_shape<Weight, Tokens, 1, kMaxSpans, Kind::kPlain>(launcher, job);
  launch_shape<Weight, Tokens, 1, kMaxSpans, Kind::kLong>(launcher, job);
}

template <class Weight>
void launch_typed(const Launcher& launcher, const Product& job) {
  if (job.tokens == 1) return launch_tokens<Weight, 1>(launcher, job);
  if (job.tokens <= 4) return launch_tokens<Weight, 4>(launcher, job);
  launch_tokens<Weight, 8>(launcher, job);
}

}  // namespace

bool suits_preloaded_gemv(const Launcher& launcher, const Product& job) {
  const Linear& linear = job.linear;
  return !linear.coded() && !linear.column_major && has_tensor_cores_for(launcher, linear) && linear.columns % 8 == 0 &&
         linear.weight.aligned_to(8) && is_aligned(job.x, 16) && (!job.norm.weight || job.norm.centres()) &&
         job.norm.width <= kWidestNorm && job.norm.weight.aligned_to(4) && job.norm.bias.aligned_to(4);
}

void launch_preloaded_gemv(const Launcher& launcher, const Product& job) {
  if (job.linear.weight.type == Type::kFloat16) return launch_typed<Float16>(launcher, job);
  launch_typed<Bfloat16>(launcher, job);
}

}  // namespace opsmith::inference
