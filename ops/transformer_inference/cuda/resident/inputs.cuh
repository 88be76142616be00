// A product's input, from the blocks that made it, through its norm, into shared memory. A warp serves one token, and
// takes turns at its slices with that token's other warps.
#pragma once

#include "cuda/resident/exchange.cuh"
#include "cuda/resident/operands.cuh"
#include "cuda/row_moments.cuh"

namespace opsmith::inference::resident {

// A warp's token, and its rank among the token's warps. The token may be past the last.
struct TokenWarp {
  int token;
  int rank;
  int warps;

  __device__ __forceinline__ TokenWarp(const Program& program, const Thread& thread)
      : token(thread.warp & ((1 << program.token_shift) - 1)),
        rank(thread.warp >> program.token_shift),
        warps(kWarps >> program.token_shift) {}
};

// The columns from `begin` to `end` of one phase's input.
struct Chunk {
  int layer;
  int phase;
  int begin;
  int end;
  bool is_first_pass;
};

// From sm_80 on, more would spill registers.
#if __CUDA_ARCH__ >= 800
inline constexpr int kMaxCount = 4;
#else
inline constexpr int kMaxCount = 8;
#endif

// A warp has `Count` slices in flight: a round. Lanes past the chunk's end repeat its last inputs, which meet weights
// of zero.
template <int Count>
class Receiver {
 public:
  __device__ __forceinline__ Receiver(const Program& program, const Thread& thread, const Chunk& chunk)
      : program_(program),
        thread_(thread),
        chunk_(chunk),
        own_(program, thread),
        norm_(program.norm(chunk.layer, chunk.phase)) {
    const bool is_given = chunk.layer == 0 && chunk.phase == kQkv;
    row_ = (is_given ? program.stream : program.shapes[chunk.phase].input) +
           min(own_.token, program.tokens - 1) * columns();
    // Or the compiler would add the row's offset to each column in 64 bits.
    asm("" : "+l"(row_));
    parity_ = is_given ? Parity::any() : Parity::of(program.first_layer + chunk.layer - (chunk.phase == kQkv ? 1 : 0));
  }

  // An RMSNorm's scale is left to the epilogue, and the first pass sums its squares.
  __device__ __forceinline__ void receive() const {
    const int end = chunk_.end;
    int first = chunk_.begin + own_.rank * kSliceColumns;  // of the round
    Quad x[Count];
    Quad values[Count] = {};  // first the norm's weights
    Quad biases[kEarlyBiases ? Count : 1] = {};
    load(first, end, x);
    if (kEarlyBiases && norm_.centres()) {
      // Without a branch between them, the loads are in flight together.
      with_element(norm_.weight.type, [&](auto element) {
        load_elements(norm_.weight.as<decltype(element)>(), first, values);
        load_elements(norm_.bias.as<decltype(element)>(), first, biases);
      });
    } else {
      load_weights(first, values);
    }
    Moments moments{};
    if (norm_.centres()) {
      if (chunk_.begin == 0 && chunk_.is_first_pass) share_moments(x);
      moments = join_moments();
    }
    if (own_.token >= program_.tokens) return;

    float squares = 0;
    const int stride = own_.warps * program_.tokens * kSliceBytes;
    const unsigned lane = thread_.lane;
    uint32_t to = shared_address(shared_at<TokenSlice>(program_.room) + own_.rank * program_.tokens + own_.token);
#pragma unroll 1
    while (first < end) {
      while (!parity_.accepts(x)) load(first, end, x);
      if (!norm_.weight) {
#pragma unroll
        for (int index = 0; index < Count; ++index) values[index] = x[index];
      } else if (!norm_.centres()) {
#pragma unroll
        for (int index = 0; index < Count; ++index) {
          squares += column_of(first, index) < end ? x[index].dot(x[index]) : 0.0F;
          values[index].multiply(x[index]);
        }
      } else {
#pragma unroll
        for (int index = 0; index < Count; ++index) {
          moments.normalize(x[index], values[index], biases[kEarlyBiases ? index : 0]);
          values[index] = x[index];
        }
        if constexpr (!kEarlyBiases) {
          load_vector(norm_.bias, first, x);
#pragma unroll
          for (int index = 0; index < Count; ++index) values[index].add(x[index]);
        }
      }
      const int slices = (end - first + stride_columns() - 1) >> (10 - program_.token_shift);
      first += Count * stride_columns();
      // Only the largest Count serves more than one round.
      const bool has_more = Count == kMaxCount && first < end;
      if (has_more) load(first, end, x);
      if (Count == 1 || (Count == kMaxCount && slices == 1)) {
        SliceWriter<1>{to, stride, 1, lane}.store(values, program_);
      } else {
        SliceWriter<Count>{to, stride, slices, lane}.store(values, program_);
      }
      if (!has_more) break;
      to += Count * stride;
      load_weights(first, values);
    }
    if (norm_.weight && !norm_.centres() && chunk_.is_first_pass) {
      float& total = control().squares[thread_.warp * kWarpSize + thread_.lane];
      total = chunk_.begin == 0 ? squares : total + squares;
    }
  }

 private:
  // Otherwise there are no registers for them.
  static constexpr bool kEarlyBiases = Count < 4;
  static_assert(kWarps * kSliceColumns == 1 << 10);

  __device__ __forceinline__ int columns() const { return program_.shapes[chunk_.phase].columns; }
  __device__ __forceinline__ int stride_columns() const { return own_.warps * kSliceColumns; }
  __device__ __forceinline__ int column_of(int first, int index) const {
    return first + 4 * thread_.lane + index * stride_columns();
  }
  // Unsigned, so that an address takes one instruction.
  __device__ __forceinline__ unsigned clamped(int first, int index, int end) const {
    return min(column_of(first, index), end - 4);
  }

  __device__ __forceinline__ void load(int first, int end, Quad (&x)[Count]) const {
#pragma unroll
    for (int index = 0; index < Count; ++index) x[index] = load_published(row_ + clamped(first, index, end));
  }

  template <class Element, int Size>
  __device__ __forceinline__ void load_elements(const Element* vector, int first, Quad (&values)[Size]) const {
#pragma unroll
    for (int index = 0; index < Size; ++index)
      values[index] = load_quad<true>(vector + clamped(first, index, chunk_.end), 4);
  }

  __device__ __forceinline__ void load_vector(Floats vector, int first, Quad (&values)[Count]) const {
    with_element(vector.type, [&](auto element) { load_elements(vector.as<decltype(element)>(), first, values); });
  }

  __device__ __forceinline__ void load_weights(int first, Quad (&values)[Count]) const {
    if (norm_.weight) load_vector(norm_.weight, first, values);
  }

  // Goes over the whole row. `x` has the chunk's first round before and after. Each warp sums about a pivot of its own,
  // so that the warps meet only once.
  __device__ __forceinline__ void share_moments(Quad (&x)[Count]) const {
    const int start = own_.rank * kSliceColumns;
    const int end = columns();
    const bool is_one_round = end == chunk_.end && end <= Count * stride_columns();
    WarpMoments own{};
    int first = start;
#pragma unroll 1
    do {
      if (!is_one_round) load(first, end, x);
      while (!parity_.accepts(x)) load(first, end, x);
      if (first == start) own.pivot = __shfl_sync(kAllLanes, median(x[0].at[0], x[0].at[1], x[0].at[2]), 0);
#pragma unroll
      for (int index = 0; index < Count; ++index) {
        own.count += static_cast<float>(min(max(end - first - index * stride_columns(), 0), kSliceColumns));
        Quad shifted = x[index];
        shifted.add({-own.pivot, -own.pivot, -own.pivot, -own.pivot});
        own.sum += column_of(first, index) < end ? shifted.sum() : 0.0F;
        own.squares += column_of(first, index) < end ? shifted.dot(shifted) : 0.0F;
      }
      first += Count * stride_columns();
    } while (first < end);
    if (!is_one_round) load(start, chunk_.end, x);
    own.sum = reduce_lanes(own.sum, Sum{});
    own.squares = reduce_lanes(own.squares, Sum{});
    if (thread_.lane == 0) control().moments[thread_.warp] = own;
    synchronize(kThreads);
  }

  // Each of eight neighbouring lanes brings one warp's.
  __device__ __forceinline__ Moments join_moments() const {
    const int rank = thread_.lane % kWarps;
    const WarpMoments part =
        rank < own_.warps ? control().moments[(rank << program_.token_shift) + own_.token] : WarpMoments{};
    const PhaseShape& shape = program_.shapes[chunk_.phase];
    const float mean = reduce_lanes(part.pivot * part.count + part.sum, Sum{}, 1, kWarps) * shape.inverse_columns;
    const float offset = part.pivot - mean;
    const float squares = reduce_lanes(part.squares + offset * (2 * part.sum + part.count * offset), Sum{}, 1, kWarps);
    return {mean, shape.norm_scale(squares < 0.0F ? 0.0F : squares)};
  }

  const Program& program_;
  const Thread& thread_;
  const Chunk& chunk_;
  TokenWarp own_;
  Norm norm_;
  const float* row_;
  Parity parity_;
};

__device__ __forceinline__ void receive(const Program& program, Thread thread, const Chunk& chunk) {
  // Zero, but the compiler does not know. So it keeps nothing that is derived from these in registers between phases.
  thread.lane += chunk.end & 1;
  thread.warp += chunk.end & 1;
  const int columns = (chunk.end - chunk.begin) << program.token_shift;
  if (columns <= kWarps * kSliceColumns) {
    Receiver<1>(program, thread, chunk).receive();
  } else if (columns <= 2 * kWarps * kSliceColumns) {
    Receiver<2>(program, thread, chunk).receive();
  } else if (kMaxCount == 4 || columns <= 4 * kWarps * kSliceColumns) {
    Receiver<4>(program, thread, chunk).receive();
  } else {
    Receiver<kMaxCount>(program, thread, chunk).receive();
  }
}

}  // namespace opsmith::inference::resident
