// Products of large or quantized matrices for up to a few dozen tokens, on tensor cores.
//
// A warp takes a tile of 16 weight rows and streams slices of them straight into registers, two rounds ahead. Each round
// the block lays the matching inputs in shared memory. Where rows are too few to fill the GPU, a tile's columns are
// shared among the block's warps and, from sm_90 on, among the blocks of a cluster.
#include <algorithm>
#include <bit>

#include "common/cluster.cuh"
#include "cuda/kernels.cuh"
#include "cuda/row_moments.cuh"
#include "cuda/slices.cuh"
#include "cuda/tune.hpp"

namespace opsmith::inference {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kRoundSlices = 32;  // of input: tokens times Tiling::ways
constexpr int kOctetsEach = kRoundSlices * kSliceOctets / kThreads;
constexpr int kMostTokenTiles = kRoundSlices / kTileTokens;

// A gated tile has 8 rows of the gate over the same rows of the other matrix.
OPSMITH_INLINE int tile_outputs(const Matrices& matrices) { return matrices.gated ? kTileRows / 2 : kTileRows; }

// The first three are powers of two.
struct Tiling {
  int tokens;  // of a block
  int ways;    // warps that share a tile
  int splits;  // blocks that do
  int token_groups;
  int rounds;  // of a block
  int ahead;
};

struct Row {
  const Linear& part;
  int index;
};

// Of an output, or with `second` its other row in a gated tile. Outputs past the end repeat the last.
__device__ __forceinline__ Row row_of(const Matrices& matrices, int output, bool second) {
  int index = min(output, static_cast<int>(matrices.outputs()) - 1);
  int part = second ? 1 : 0;
  for (; index >= matrices.parts[part].rows; ++part) index -= static_cast<int>(matrices.parts[part].rows);
  return {matrices.parts[part], index};
}

// A lane's two weight rows, and its shares of one slice of them.
template <class Stored>
struct TileRows {
  struct Slice {
    typename Stored::Share shares[2];
    float scales[2];
  };

  const char* weights[2];
  const float* scales[2];
  int end;  // of the block's columns

  __device__ __forceinline__ TileRows(const Matrices& matrices, int tile, int end_column) : end(end_column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = tile * tile_outputs(matrices) + threadIdx.x % kWarpSize / 4 + (matrices.gated ? 0 : 8 * half);
      const Row row = row_of(matrices, output, matrices.gated && half == 1);
      weights[half] = row.part.weight.as<char>() + row.index * row.part.row_bytes();
      scales[half] = row.part.scales + row.index * row.part.groups();
    }
  }

  __device__ __forceinline__ void fetch(Slice& to, int slice) const {
    const int columns = end - slice * kSliceColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = weights[half] + int64_t{slice} * Stored::kSliceBytes;
      to.shares[half].fetch(threadIdx.x % 4, min(columns, kSliceColumns), [&](auto words, bool valid, int byte) {
        return load_streaming<decltype(words)>(valid, from + byte);
      });
      to.scales[half] = !Stored::kCoded ? 1.0F : columns > 0 ? __ldg(scales[half] + slice) : 0.0F;
    }
  }

  __device__ __forceinline__ void prefetch(int slice) const {
    const int byte = threadIdx.x % 2 * 128;
    if (slice * kSliceColumns + byte * 8 / Stored::kBits >= end || byte >= Stored::kSliceBytes) return;
    prefetch_to_l2((threadIdx.x % 4 < 2 ? weights[0] : weights[1]) + int64_t{slice} * Stored::kSliceBytes + byte);
  }
};

// The octets of input that a thread brings each round: one column's, of two tokens. An RMSNorm's scale is left to the
// end, since a block may see only a part of each row.
template <class Stored>
class Inputs {
 public:
  __device__ __forceinline__ Inputs(const Projection& job, const Tiling& tiling, int first_token, int tokens)
      : way_(threadIdx.x / kSliceOctets % tiling.ways),
        token_(threadIdx.x / kSliceOctets / tiling.ways),
        spacing_(kThreads / kSliceOctets / tiling.ways),
        tokens_(tokens),
        row_(job.x + (first_token + min(token_, tokens - 1)) * job.matrices.columns()) {}

  __device__ __forceinline__ void find_moments(const Projection& job, Moments (&moments)[kRoundSlices]) const {
    const int width = static_cast<int>(job.norm.width);
#pragma unroll 1
    for (int item = 0; item < kOctetsEach && item * spacing_ < tokens_; ++item) {
      const float* row = row_ + (has(item) ? int64_t{item * spacing_} * width : 0);
      MomentSums sums(row, width);
#pragma unroll 8
      for (int column = threadIdx.x % kSliceOctets * 4; column < width; column += kSliceOctets * 4)
        sums.add(load_quad<true>(row + column, 4), 4);
      const Moments found = sums.of_lanes(kSliceOctets, job.norm);
      if (threadIdx.x % kSliceOctets == 0) moments[place(item)] = found;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void fetch(const Projection& job, int first_slice, int end) {
    column_ = (first_slice + way_) * kSliceColumns + threadIdx.x % kSliceOctets * 8;
    const bool inside = column_ < end;
#pragma unroll
    for (int item = 0; item < kOctetsEach; ++item) {
      const float* from = row_ + item * spacing_ * job.matrices.columns() + column_;
      octets_[item] = {load_quad_if(inside && has(item), from), load_quad_if(inside && has(item), from + 4)};
    }
    weights_.fetch(inside && job.norm.weight, job.norm.weight, column_);
  }

  __device__ __forceinline__ void store(const Norm& norm, const Moments (&moments)[kRoundSlices], InputSlice* slices) {
    if (norm.weight) normalize(norm, moments);
#pragma unroll
    for (int item = 0; item < kOctetsEach; ++item) {
      if (item * spacing_ < tokens_) slices[place(item)].template store<Stored>(has(item), octets_[item]);
    }
  }

  __device__ __forceinline__ void share_squares(float (&squares)[kRoundSlices]) const {
#pragma unroll
    for (int item = 0; item < kOctetsEach; ++item) {
      const float sum = reduce_lanes(squares_[item], Sum{}, 1, kSliceOctets);
      if (threadIdx.x % kSliceOctets == 0) squares[place(item)] = sum;
    }
  }

 private:
  __device__ __forceinline__ bool has(int item) const { return token_ + item * spacing_ < tokens_; }
  // A way's tokens lie together.
  __device__ __forceinline__ int place(int item) const { return (way_ * kOctetsEach + item) * spacing_ + token_; }

  __device__ __forceinline__ void normalize(const Norm& norm, const Moments (&moments)[kRoundSlices]) {
    const Octet weight = weights_.widened(norm.weight.type);
    if (norm.centres()) {
#pragma unroll
      for (int item = 0; item < kOctetsEach; ++item) {
        moments[place(item)].normalize(octets_[item].low, weight.low, {});
        moments[place(item)].normalize(octets_[item].high, weight.high, {});
      }
      weights_.fetch(column_ < norm.width, norm.bias, column_);
      const Octet bias = weights_.widened(norm.bias.type);
#pragma unroll
      for (Octet& octet : octets_) {
        octet.low.add(bias.low);
        octet.high.add(bias.high);
      }
      return;
    }
#pragma unroll
    for (int item = 0; item < kOctetsEach; ++item) {
      auto& [low, high] = octets_[item];
      squares_[item] += low.dot(low) + high.dot(high);
      low.multiply(weight.low);
      high.multiply(weight.high);
    }
  }

  int way_;
  int token_;
  int spacing_;
  int tokens_;
  const float* row_;
  int column_ = 0;
  Octet octets_[kOctetsEach];
  StoredOctet weights_;
  float squares_[kOctetsEach] = {};
};

// `inputs` has a slice for each token. Columns of the instruction past the last token repeat it.
template <class Stored>
__device__ __forceinline__ void multiply_slice(float4 (&sums)[kMostTokenTiles], const typename TileRows<Stored>::Slice& weights,
                                               const InputSlice* inputs, int tokens) {
  using Operand = typename Stored::Operand;
  constexpr bool kScaled = std::is_same_v<Operand, Float16>;
  const int lane = threadIdx.x % kWarpSize;
  uint4 octets[2][4];
#pragma unroll
  for (int index = 0; index < 8; ++index) octets[index / 4][index % 4] = weights.shares[index / 4].octet(index % 4);
#pragma unroll
  for (int tile = 0; tile < kMostTokenTiles; ++tile) {
    if (tile * kTileTokens >= tokens) break;
    const InputSlice& own = inputs[min(tile * kTileTokens + lane / 4, tokens - 1)];
    float4 products[2] = {};
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      multiply_octets<Operand>(products[index % 2], octets[0][index / 2], octets[1][index / 2],
                               own.parts[index / 2][index % 2][lane % 4]);
    }
    const int token = tile * kTileTokens + lane % 4 * 2;
    const float even = kScaled ? inputs[min(token, tokens - 1)].unscale : 1.0F;
    const float odd = kScaled ? inputs[min(token + 1, tokens - 1)].unscale : 1.0F;
    const float top = weights.scales[0] * Stored::kUnit;
    const float bottom = weights.scales[1] * Stored::kUnit;
    sums[tile].x += (products[0].x + products[1].x) * top * even;
    sums[tile].y += (products[0].y + products[1].y) * top * odd;
    sums[tile].z += (products[0].z + products[1].z) * bottom * even;
    sums[tile].w += (products[0].w + products[1].w) * bottom * odd;
  }
}

struct Partials {
  float sums[kWarps][kRoundSlices][kTileRows + 4];  // by warp, token and row; padded against bank conflicts
  float squares[kRoundSlices];
};

// Adds up what the warps and blocks that share a tile have found. The blocks share out the outputs too.
__device__ __forceinline__ void finish(const Projection& job, const Tiling& tiling, const Partials& own, int first_tile,
                                       int first_token, int tokens) {
  const Matrices& matrices = job.matrices;
  const int each = tile_outputs(matrices);
  const int block_outputs = each * kWarps / tiling.ways;
  const bool scales_sums = job.norm.weight && !job.norm.centres();
  const int share = ceil_div(block_outputs * tokens, tiling.splits);
  const int begin = blockIdx.x % tiling.splits * share;
  for (int item = begin + threadIdx.x; item < min(begin + share, block_outputs * tokens); item += kThreads) {
    const int token = item / block_outputs;
    const int place = item % block_outputs;
    const int output = first_tile * each + place;
    if (output >= matrices.outputs()) continue;
    const int64_t index = (first_token + token) * matrices.outputs() + output;
    const float residual = job.residual == nullptr ? 0.0F : job.residual[index];
    float sums[2] = {};
    float squares = 0;
    for (int way = 0; way < tiling.ways; ++way) {
#pragma unroll 4
      for (int block = 0; block < tiling.splits; ++block) {
        const Partials& partials = *in_cluster_block(&own, block);
        const float* rows = partials.sums[place / each * tiling.ways + way][token] + place % each;
        sums[0] += rows[0];
        if (matrices.gated) sums[1] += rows[each];
        if (scales_sums) squares += partials.squares[way * kRoundSlices / tiling.ways + token];
      }
    }
    const float scale = scales_sums ? job.norm.scale(squares) : 1.0F;
    const auto biased = [&](int half) {
      const Row row = row_of(matrices, output, half == 1);
      return sums[half] * scale + (row.part.bias ? row.part.bias.get(row.index) : 0.0F);
    };
    job.out.set(index, activate(job.activation, biased(0)) * (matrices.gated ? biased(1) : 1.0F) + residual);
  }
}

// Two blocks fit a multiprocessor: one that computes, and the next kernel's, which loads.
template <class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    streamed_product(const __grid_constant__ Projection job, const __grid_constant__ Tiling tiling) {
  __shared__ union {
    InputSlice inputs[2][kRoundSlices];
    Partials partials;
  } shared;
  __shared__ Moments moments[kRoundSlices];
  let_next_kernel_start();

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int way = warp % tiling.ways;
  // Neighbouring clusters take the same rows for other tokens, and so find them in the cache.
  const int cluster = blockIdx.x / tiling.splits;
  const int first_token = cluster % tiling.token_groups * tiling.tokens;
  const int tokens = min(tiling.tokens, static_cast<int>(job.tokens) - first_token);
  const int first_tile = cluster / tiling.token_groups * (kWarps / tiling.ways);
  int slice = blockIdx.x % tiling.splits * tiling.rounds * tiling.ways;
  const int end = min(static_cast<int>(job.matrices.columns()), (slice + tiling.rounds * tiling.ways) * kSliceColumns);

  const TileRows<Stored> rows(job.matrices, first_tile + warp / tiling.ways, end);
  typename TileRows<Stored>::Slice weights[2];
  rows.fetch(weights[0], slice + way);
  rows.fetch(weights[1], slice + tiling.ways + way);
  for (int round = 2; round < tiling.ahead; ++round) rows.prefetch(slice + round * tiling.ways + way);
  for (int column = slice * kSliceColumns + threadIdx.x * 32; job.norm.weight && column < end; column += kThreads * 32)
    prefetch_to_l2((job.norm.weight + column).data);
  Inputs<Stored> inputs(job, tiling, first_token, tokens);
  wait_for_earlier_kernels();

  if (job.norm.centres()) inputs.find_moments(job, moments);
  inputs.fetch(job, slice, end);
  float4 sums[kMostTokenTiles] = {};
  while (slice * kSliceColumns < end) {
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      if (slice * kSliceColumns >= end) break;
      inputs.store(job.norm, moments, shared.inputs[turn]);
      __syncthreads();
      multiply_slice<Stored>(sums, weights[turn], shared.inputs[turn] + way * kRoundSlices / tiling.ways, tokens);
      // Loads come back in order, so the inputs go first.
      inputs.fetch(job, slice + tiling.ways, end);
      rows.fetch(weights[turn], slice + 2 * tiling.ways + way);
      if (tiling.ahead > 2) rows.prefetch(slice + tiling.ahead * tiling.ways + way);
      slice += tiling.ways;
    }
  }

  __syncthreads();
  inputs.share_squares(shared.partials.squares);
#pragma unroll
  for (int tile = 0; tile < kMostTokenTiles; ++tile) {
    auto* const pair = shared.partials.sums[warp] + tile * kTileTokens + lane % 4 * 2;
    pair[0][lane / 4] = sums[tile].x;
    pair[1][lane / 4] = sums[tile].y;
    pair[0][lane / 4 + 8] = sums[tile].z;
    pair[1][lane / 4 + 8] = sums[tile].w;
  }
  synchronize_cluster(tiling.splits);
  finish(job, tiling, shared.partials, first_tile, first_token, tokens);
  // A block's shared memory ends with it.
  if (tiling.splits > 1) synchronize_cluster(tiling.splits);
}

int64_t blocks_of(const Projection& job, const Tiling& tiling) {
  const int64_t block_outputs = tile_outputs(job.matrices) * kWarps / tiling.ways;
  return ceil_div(job.matrices.outputs(), block_outputs) * ceil_div<int64_t>(job.tokens, tiling.tokens) * tiling.splits;
}

// Each block reads the inputs again, so blocks are as large as still fills the GPU.
Tiling tile(const Launcher& launcher, const Projection& job) {
  constexpr int kMostClusterBlocks = 8;
  const auto slices = static_cast<int>(job.matrices.parts[0].groups());
  Tiling tiling{static_cast<int>(std::min<uint64_t>(std::bit_ceil(static_cast<uint64_t>(job.tokens)), tune("TB", kRoundSlices))), 1, 1, 0, 0, tune("AHEAD", 4)};
  while (blocks_of(job, tiling) * 100 < launcher.multiprocessors * tune("FILL", 70) && 2 * tiling.ways * tiling.splits <= slices) {
    const bool has_more_ways = tiling.ways < kWarps;
    if (has_more_ways && 2 * tiling.ways * tiling.tokens <= kRoundSlices) {
      tiling.ways *= 2;
    } else if (launcher.architecture >= 90 && tiling.splits < tune("CLUSTER", kMostClusterBlocks)) {
      tiling.splits *= 2;
    } else if (has_more_ways) {
      tiling.tokens /= 2;
    } else {
      break;
    }
  }
  tiling.token_groups = static_cast<int>(ceil_div<int64_t>(job.tokens, tiling.tokens));
  tiling.rounds = ceil_div(slices, tiling.ways * tiling.splits);
  return tiling;
}

}  // namespace

bool suits_streamed_product(const Launcher& launcher, const Projection& job) {
  const Matrices& matrices = job.matrices;
  return has_tensor_cores_for(launcher, matrices.parts[0]) &&
         std::all_of(matrices.parts, matrices.parts + matrices.count, has_whole_pieces) && is_aligned(job.x, 16) &&
         is_aligned(job.norm.weight.data, 16) && is_aligned(job.norm.bias.data, 16);
}

void launch_streamed_product(const Launcher& launcher, const Projection& job) {
  const Tiling tiling = tile(launcher, job);
  const Grid grid{static_cast<unsigned>(blocks_of(job, tiling)), kThreads, 0, static_cast<unsigned>(tiling.splits)};
  const Linear& first = job.matrices.parts[0];
  with_storage(first.coding, first.weight.type,
               [&](auto stored) { launcher.overlapped(streamed_product<decltype(stored)>, grid, job, tiling); });
}

}  // namespace opsmith::inference
