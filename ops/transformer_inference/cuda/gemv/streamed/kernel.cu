// GEMV for large or quantized matrices and a few tokens, on tensor cores.
//
// A block lays a chunk of the inputs in shared memory. Each of its warps streams a tile of weight rows past them,
// straight into registers and two slices ahead. Where rows are too few to fill the GPU, a tile's columns are shared
// among the block's warps and, from sm_90 on, among the blocks of a cluster (split-K).
#include <algorithm>
#include <bit>

#include "cuda/gemv/gemv.cuh"
#include "cuda/gemv/streamed/epilogue.cuh"
#include "cuda/gemv/streamed/prologue.cuh"

namespace opsmith::inference {
namespace streamed {
namespace {

// A lane's two weight rows, one for each of a tile's two B operands.
template <class Stored>
struct TileRows {
  struct Slice {
    typename Stored::Share shares[2];
    float scales[2];
  };

  const char* weights[2];
  const float* scales[2];

  __device__ __forceinline__ TileRows(const Matrices& matrices, int tile) {
    const int column = threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(matrices, tile, column / 2 * 4 + half * 2 + column % 2);
      weights[half] = row.matrix.weight.as<char>() + row.index * row.matrix.row_bytes();
      scales[half] = row.matrix.scales + row.index * row.matrix.groups();
    }
  }

  __device__ __forceinline__ void fetch(Slice& to, int slice, int end_column) const {
    const int columns = min(end_column - slice * kSliceColumns, kSliceColumns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* from = weights[half] + int64_t{slice} * Stored::kSliceBytes;
      to.shares[half].fetch(threadIdx.x % 4, columns, [&](auto words, bool valid, int byte) {
        return load_streaming<decltype(words)>(valid, from + byte);
      });
      if constexpr (Stored::kCoded) to.scales[half] = columns > 0 ? __ldg(scales[half] + slice) : 0.0F;
    }
  }
};

// `inputs` is the slice's lines. Where they are fewer than a tile, they repeat.
template <class Stored, int LineTiles>
__device__ __forceinline__ void multiply_slice(Sums& sums, const typename TileRows<Stored>::Slice& weights,
                                               const LineSlice* inputs, Count lines) {
  using Operand = typename Stored::Operand;
  constexpr bool kScaled = std::is_same_v<Operand, Float16>;
  const int lane = threadIdx.x % kWarpSize;
  const LineSlice* own = inputs + lines.remainder(lane / 4);
  Sums products = {};
  Sums& target = kScaled ? products : sums;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const uint4 octets[] = {weights.shares[0].octet(index), weights.shares[1].octet(index)};
#pragma unroll
    for (int tile = 0; tile < LineTiles; ++tile) {
      const uint4 first = own[tile * kTileLines].operands[2 * index][lane % 4];
      const uint4 second = own[tile * kTileLines].operands[2 * index + 1][lane % 4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_add<Operand>(target[tile][half], first, octets[half].x, octets[half].y);
        multiply_add<Operand>(target[tile][half], second, octets[half].z, octets[half].w);
      }
    }
  }
#pragma unroll
  for (int half = 0; kScaled && half < 2; ++half) {
    const auto scale_of = [&](int column) {
      return Stored::kCoded ? __shfl_sync(kAllLanes, weights.scales[half], 4 * column) : 1.0F;
    };
    const float even = scale_of(lane % 4 * 2);
    const float odd = scale_of(lane % 4 * 2 + 1);
#pragma unroll
    for (int tile = 0; tile < LineTiles; ++tile) {
      const float2 unscales{own[tile * kTileLines].unscales[0], own[tile * kTileLines].unscales[1]};
      sums[tile][half].x += products[tile][half].x * even * unscales.x;
      sums[tile][half].y += products[tile][half].y * odd * unscales.x;
      sums[tile][half].z += products[tile][half].z * even * unscales.y;
      sums[tile][half].w += products[tile][half].w * odd * unscales.y;
    }
  }
}

OPSMITH_INLINE int chunk_size(const Tiling& tiling) { return tiling.chunk_slices << tiling.lines.shift; }
OPSMITH_INLINE int chunks_held(const Tiling& tiling) {
  return tiling.is_laid_out && tiling.chunk_slices < tiling.block_slices ? 2 : 1;
}

// Registers leave room for two blocks on a multiprocessor: one that computes, and the next kernel's, which loads.
template <class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    multiply(const __grid_constant__ Projection job, const __grid_constant__ Tiling tiling, const LineSlice* laid_out) {
  extern __shared__ LineSlice chunks[];
  auto& gathered = *reinterpret_cast<Gathered*>(chunks + chunks_held(tiling) * chunk_size(tiling));
  let_next_kernel_start();

  const Part part(job, tiling);
  const int warp_splits = tiling.warp_splits.value();
  const int warp_split = tiling.warp_splits.remainder(threadIdx.x / kWarpSize);
  const TileRows<Stored> rows(job.matrices, part.first_tile + tiling.warp_splits.quotient(threadIdx.x / kWarpSize));
  typename TileRows<Stored>::Slice weights[2];
  rows.fetch(weights[0], part.first_slice + warp_split, part.end_column);
  rows.fetch(weights[1], part.first_slice + warp_splits + warp_split, part.end_column);
  for (int column = part.first_slice * kSliceColumns + threadIdx.x * 32; job.norm.weight && column < part.end_column;
       column += kThreads * 32)
    prefetch_to_l2((job.norm.weight + column).data);
  fetch_biases(job, tiling, part, gathered);
  // A block's shared memory may be written once it has started.
  if (tiling.splits.shift > 0) synchronize_cluster(tiling.splits.value());
  wait_for_earlier_kernels();

  Sums sums = {};
  float squares[2] = {};
  const auto slices_from = [&](int first) {
    return min(tiling.chunk_slices, ceil_div(part.end_column, kSliceColumns) - first);
  };
  const auto copy_chunk = [&](int first, LineSlice* to) {
    const int64_t slice = tiling.tokens().quotient(part.first_token) * job.matrices.parts[0].groups() + first;
    start_copy(laid_out + (slice << tiling.lines.shift), slices_from(first) * tiling.lines.value(), to);
  };
  if (tiling.is_laid_out) copy_chunk(part.first_slice, chunks);
  int held_at = 0;
  for (int first = part.first_slice; first * kSliceColumns < part.end_column; first += tiling.chunk_slices) {
    const LineSlice* chunk = chunks + held_at;
    if (tiling.is_laid_out) {
      finish_copies();
      __syncthreads();
      held_at = chunk_size(tiling) - held_at;
      copy_chunk(first + tiling.chunk_slices, chunks + held_at);
    } else {
      if (first > part.first_slice) __syncthreads();
      if (tiling.line_tokens.shift == 0) {
        bring_chunk<Stored, 1>(job, tiling, part, first, chunks, squares);
      } else {
        bring_chunk<Stored, 2>(job, tiling, part, first, chunks, squares);
      }
      __syncthreads();
    }
    const int end = slices_from(first);
    for (int slice = warp_split; slice < end;) {
#pragma unroll
      for (int buffer = 0; buffer < 2 && slice < end; ++buffer, slice += warp_splits) {
        const LineSlice* inputs = chunk + (slice << tiling.lines.shift);
        if (tiling.lines.value() > kTileLines) {
          multiply_slice<Stored, kLineTiles>(sums, weights[buffer], inputs, tiling.lines);
        } else {
          multiply_slice<Stored, 1>(sums, weights[buffer], inputs, tiling.lines);
        }
        rows.fetch(weights[buffer], first + slice + 2 * warp_splits, part.end_column);
      }
    }
  }
  send_sums(job, tiling, part, sums, squares, gathered);
  finish(job, tiling, part, gathered);
}

int64_t blocks_of(const Projection& job, const Tiling& tiling) {
  const int64_t block_outputs = tile_outputs(job.matrices) << tiling.tiles().shift;
  return ceil_div(job.matrices.outputs(), block_outputs) * ceil_div<int64_t>(job.tokens, tiling.tokens().value())
         << tiling.splits.shift;
}

// A block for each multiprocessor, or nearly. A second one hides a long product's waits.
int64_t blocks_wanted(const Launcher& launcher, const Matrices& matrices) {
  constexpr int64_t kLongWeights = 30'000'000;
  const int64_t weights = matrices.outputs() * (matrices.gated ? 2 : 1) * matrices.columns();
  return launcher.gpu.multiprocessors * (weights > kLongWeights ? 140 : 95) / 100;
}

// Each block reads the inputs again, so blocks are as large as still fills the GPU.
Tiling tile(const Launcher& launcher, const Projection& job, bool is_laid_out) {
  // Of slices of lines, which shared memory holds at once. It must stay within what a T4 allows a block.
  constexpr int kRoom = 64;
  const int chunk_room = is_laid_out ? kRoom / 2 : kRoom;
  const auto slices = static_cast<int>(job.matrices.parts[0].groups());
  Tiling tiling{};
  tiling.is_laid_out = is_laid_out;
  tiling.line_tokens.shift = job.may_round_inputs && job.tokens > kTileLines ? 1 : 0;
  while (tiling.tokens().value() < job.tokens && tiling.lines.value() < kMaxLines) ++tiling.lines.shift;
  while (blocks_of(job, tiling) < blocks_wanted(launcher, job.matrices) &&
         2 << (tiling.warp_splits.shift + tiling.splits.shift) <= slices) {
    const bool can_share = items_of_block(tiling).shift > 0;
    const bool has_more_warps = can_share && tiling.warp_splits.value() < kWarps &&
                                4 * tiling.warp_splits.value() << tiling.lines.shift <= chunk_room;
    const bool has_more_splits = can_share && launcher.gpu.architecture >= 90 && tiling.splits.value() < kMaxSplits;
    // Warp splits need no cluster, but only blocks share out the inputs too.
    const bool has_few_inputs = tiling.warp_splits.value() << tiling.tokens().shift <= 2;
    if (has_more_warps && (has_few_inputs || !has_more_splits)) {
      ++tiling.warp_splits.shift;
    } else if (has_more_splits) {
      ++tiling.splits.shift;
    } else if (tiling.warp_splits.value() < kWarps && tiling.lines.shift > 2) {
      --tiling.lines.shift;
    } else {
      break;
    }
  }
  tiling.token_groups = static_cast<int>(ceil_div<int64_t>(job.tokens, tiling.tokens().value()));
  tiling.block_slices = ceil_div(slices, tiling.splits.value());
  tiling.chunk_slices = std::min(tiling.block_slices, tiling.lines.quotient(chunk_room));
  return tiling;
}

}  // namespace
}  // namespace streamed

bool suits_streamed_gemv(const Launcher& launcher, const Projection& job) {
  const Matrices& matrices = job.matrices;
  return has_tensor_cores_for(launcher, matrices.parts[0]) &&
         std::all_of(matrices.parts, matrices.parts + matrices.count, has_whole_pieces) && job.x.aligned_to(4) &&
         is_aligned(job.norm.weight.data, 16) && is_aligned(job.norm.bias.data, 16);
}

int64_t streamed_gemv_floats(int64_t tokens, int64_t columns) {
  using namespace streamed;
  const auto together =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(tokens, kMaxLines))));
  return ceil_div(tokens, together) * together * ceil_div<int64_t>(columns, kSliceColumns) *
         int64_t{sizeof(LineSlice) / sizeof(float)};
}

void launch_streamed_gemv(Launcher launcher, Projection job, float* room) {
  using namespace streamed;
  const bool is_laid_out = job.norm.centres() || (job.norm.weight && job.tokens > kTileLines);
  const Tiling tiling = tile(launcher, job, is_laid_out);
  const size_t shared_bytes = chunks_held(tiling) * chunk_size(tiling) * sizeof(LineSlice) + Gathered::bytes(tiling);
  const Grid grid{static_cast<unsigned>(blocks_of(job, tiling)), kThreads, static_cast<unsigned>(shared_bytes),
                  static_cast<unsigned>(tiling.splits.value())};
  auto* laid_out = reinterpret_cast<LineSlice*>(room);
  with_storage(job.matrices.parts[0].coding, job.matrices.parts[0].weight.type, [&](auto stored) {
    using Stored = decltype(stored);
    if (tiling.is_laid_out) {
      launcher.overlapped(prologue<Stored>, {static_cast<unsigned>(job.tokens), kThreads}, job, tiling, laid_out);
      launcher.may_overlap = true;
      job.norm = {};
    }
    launcher.overlapped(multiply<Stored>, grid, job, tiling, laid_out);
  });
}

}  // namespace opsmith::inference
