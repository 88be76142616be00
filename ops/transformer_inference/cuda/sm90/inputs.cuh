// A product's input, from the blocks that made it into shared memory. A warp owns every eighth slice of the columns,
// and waits for those alone.
#pragma once

#include "cuda/row_moments.cuh"
#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/program.cuh"

namespace opsmith::inference::sm90 {

// The one-instruction reductions are not even declared before sm_80, and in Microsoft mode the front end looks a name
// up although its template is never instantiated.
template <class Combine>
__device__ __forceinline__ uint32_t reduce_warp(uint32_t value, [[maybe_unused]] Combine combine) {
  static_assert(std::is_same_v<Combine, Sum> || std::is_same_v<Combine, Max>);
#if __CUDA_ARCH__ >= 800
  return std::is_same_v<Combine, Sum> ? __reduce_add_sync(kAllLanes, value) : __reduce_max_sync(kAllLanes, value);
#else
  return reduce_lanes(value, combine);
#endif
}

// A slice as the instruction's B operand. A weight row's even pairs go to the top half of the A operand and its odd
// pairs to the bottom half, so there are four columns: leading bits and remainders for each half.
struct alignas(16) TokenSlice {
  uint4 columns[2][4][4];  // by two of a lane's octets; column; lane
  float unscale;

  // The whole warp calls it, each lane with its four neighbouring inputs.
  template <class Stored>
  __device__ __forceinline__ void store(const Quad& x, int lane) {
    using Operand = typename Stored::Operand;
    Float16Range range;
    if constexpr (std::is_same_v<Operand, Float16>) {
      range = Float16Range::for_magnitude(__uint_as_float(reduce_warp(__float_as_uint(x.largest_magnitude()), Max{})));
      unscale = range.unscale * Stored::kUnit;
    }
    const uint4 parts = split<Operand>(x, range.scale);
    const uint32_t pairs[2][2] = {{parts.x, parts.y}, {parts.z, parts.w}};
    const int index = Stored::index_of(lane / 2);
    uint32_t* octet = &columns[index / 2][0][Stored::lane_of(lane / 2)].x + index % 2 * 2;
    constexpr int kColumnWords = 16;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        if constexpr (Stored::kCoded) {
          auto* halves = reinterpret_cast<uint16_t*>(octet + part * kColumnWords + pair) + lane % 2;
          halves[0] = static_cast<uint16_t>(pairs[pair][part]);
          halves[4 * kColumnWords] = static_cast<uint16_t>(pairs[pair][part] >> 16);
        } else {
          octet[(2 * pair + part) * kColumnWords + lane % 2] = pairs[pair][part];
        }
      }
    }
  }
};

// A warp's count of inputs, and their sum and sum of squares about a pivot.
struct alignas(16) WarpMoments {
  float pivot;
  float count;
  float sum;
  float squares;
};

// Each of eight neighbouring lanes brings one warp's.
__device__ __forceinline__ Moments join_moments(const WarpMoments part, const Norm& norm) {
  const float mean = norm.mean_of(reduce_lanes(part.pivot * part.count + part.sum, Sum{}, 1, kWarps));
  const float offset = part.pivot - mean;
  const float squares = reduce_lanes(part.squares + offset * (2 * part.sum + part.count * offset), Sum{}, 1, kWarps);
  return {mean, norm.scale(squares < 0.0F ? 0.0F : squares)};
}

// A phase's shared memory. Phases alternate between two of each but `inputs`, as a warp may be one phase ahead.
struct Scratch {
  TokenSlice* inputs;
  WarpMoments* moments;  // one for each warp, for a LayerNorm
  float* squares;        // the same for an RMSNorm
  float* sums;           // [rows][warps]
};

__device__ __forceinline__ float sum_of_warps(const float* parts) {
  return load_quad<true>(parts, 4).sum() + load_quad<true>(parts + 4, 4).sum();
}

// Takes in `Count` of the warp's slices from `first` on, and returns the lane's sum of their squares for an RMSNorm,
// whose scale is left to the end. Even a warp with no slice waits, which keeps it from running further ahead.
template <class Stored, int Count>
__device__ __forceinline__ float receive_slices(const Thread& thread, const float* x, int columns, const Norm& norm,
                                                int first, const Scratch& scratch) {
  constexpr int kStride = kWarps * kSliceColumns;
  const int start = first * kSliceColumns + thread.lane * 4;
  int at[Count];
#pragma unroll
  for (int index = 0; index < Count; ++index) at[index] = min(start + index * kStride, columns - 4);
  // Left unset on any path, they would take registers throughout the kernel.
  Quad weights[Count] = {};
  Quad biases[Count] = {};
  if (norm.weight) {
    with_element(norm.weight.type, [&](auto element) {
      using Element = decltype(element);
      // Without a branch between them, the loads are in flight together.
      const Element* added = (norm.centres() ? norm.bias : norm.weight).template as<Element>();
#pragma unroll
      for (int index = 0; index < Count; ++index) {
        weights[index] = load_quad<true>(norm.weight.as<Element>() + at[index], 4);
        biases[index] = load_quad<true>(added + at[index], 4);
      }
    });
  }
  Quad quads[Count];
  await(x, at, quads);

  const auto inside = [&](int index) { return start + index * kStride < columns; };
  const auto over_lane = [&](auto term) {
    float sum = 0;
#pragma unroll
    for (int index = 0; index < Count; ++index) sum += inside(index) ? term(quads[index]) : 0.0F;
    return sum;
  };
  const auto square = [](const Quad& quad) { return quad.dot(quad); };
  float squares = 0;
  if (norm.centres()) {
    // Each warp sums about a pivot of its own, so that the warps meet only once.
    const Quad& own = quads[0];
    const float pivot = __shfl_sync(kAllLanes, median(own.at[0], own.at[1], own.at[2]), 0);
    const auto shifted = [&](Quad quad) {
      quad.add({-pivot, -pivot, -pivot, -pivot});
      return quad;
    };
    const float count = reduce_warp(min(Count, max(0, ceil_div(columns - start, kStride))), Sum{}) * 4.0F;
    const float sum = reduce_lanes(over_lane([&](const Quad& quad) { return shifted(quad).sum(); }), Sum{});
    const float spread = reduce_lanes(over_lane([&](const Quad& quad) { return square(shifted(quad)); }), Sum{});
    scratch.moments[thread.warp] = {pivot, count, sum, spread};
    synchronize(kThreads);
    const Moments moments = join_moments(scratch.moments[thread.lane % kWarps], norm);
#pragma unroll
    for (int index = 0; index < Count; ++index) moments.normalize(quads[index], weights[index], biases[index]);
  } else if (norm.weight) {
    squares = over_lane(square);
#pragma unroll
    for (int index = 0; index < Count; ++index) quads[index].multiply(weights[index]);
  }
  // The room is a whole number of such groups.
#pragma unroll
  for (int index = 0; index < Count; ++index)
    scratch.inputs[first + index * kWarps].store<Stored>(inside(index) ? quads[index] : Quad{}, thread.lane);
  return squares;
}

template <class Stored, int Count>
__device__ __forceinline__ void receive(const Thread& thread, const float* x, int columns, const Norm& norm,
                                        const Scratch& scratch) {
  float squares = 0;
#pragma unroll 1
  for (int first = 0; first == 0 || (Count > 1 && first * kSliceColumns < columns); first += Count * kWarps)
    squares += receive_slices<Stored, Count>(thread, x, columns, norm, first + thread.warp, scratch);
  if (norm.weight && !norm.centres()) scratch.squares[thread.warp] = reduce_lanes(squares, Sum{});
  __syncwarp();
}

}  // namespace opsmith::inference::sm90
