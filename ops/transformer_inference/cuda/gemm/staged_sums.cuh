// The tensor cores leave a token's sums spread over many warps. They are staged in shared memory as [tokens][128 rows],
// in the model's type, so that a warp then reads the residual and writes the output in whole cache lines.
#pragma once

#include "common/packets.cuh"
#include "common/warp_gemm.cuh"
#include "cuda/gemm/device_code.cuh"
#include "cuda/gemm/tiling.hpp"

namespace opsmith::inference::gemm {

// The XOR spreads the eight tokens of one instruction's results over the banks of shared memory.
template <class Element>
__device__ __forceinline__ int staged_index(int token, int row) {
  return token * kTileRows + (row ^ (sizeof(Element) == 4 ? (token & 6) * 4 : (token & 7) * 8));
}

// One MMA's results: 16 rows from `row` on, by 8 tokens from `token` on.
template <class Element>
__device__ __forceinline__ void stage_sums(char* staged, int token, int row, const float4& sums) {
  Element* first = reinterpret_cast<Element*>(staged) + token * kTileRows;
  const int lane = lane_index();
  unrolled<2>([&](int half) {
    const float2 pair = half == 0 ? float2{sums.x, sums.y} : float2{sums.z, sums.w};
    if constexpr (std::is_same_v<Element, float>) {
      float* to = first + staged_index<float>(lane % 4 * 2, row + 8 * half + lane / 4);
      to[0] = pair.x;
      to[kTileRows] = pair.y;
    } else {
      uint32_t word = pack<Element>(pair.x, pair.y);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      *reinterpret_cast<uint32_t*>(first + staged_index<Element>(lane / 4, row + 8 * half + lane % 4 * 2)) = word;
    }
  });
}

// Split-K's reduction, by `threads` threads: `bytes` of staged sums become the total of each from(split), in order.
template <class Element, class From>
__device__ __forceinline__ void add_splits(char* to, int bytes, int splits, int thread, int threads, From from) {
  using Vector = Packet<Element, 16 / sizeof(Element)>;
#pragma unroll 1
  for (int byte = thread * 16; byte < bytes; byte += threads * 16) {
    uint4 parts[kMaxSplits] = {};
    unrolled<kMaxSplits>([&](int split) {
      if (split < 2 || split < splits) parts[split] = *reinterpret_cast<const uint4*>(from(split) + byte);
    });
    Vector total;
    unrolled<4>([&](int word) {
      float2 sum{};
      unrolled<kMaxSplits>([&](int split) {
        const uint32_t bits = reinterpret_bits<Vector>(parts[split]).words[word];
        const float2 pair = sizeof(Element) == 4 ? float2{__uint_as_float(bits), 0} : unpack<Element>(bits);
        sum = {sum.x + pair.x, sum.y + pair.y};
      });
      if constexpr (sizeof(Element) == 4) {
        total.words[word] = __float_as_uint(sum.x);
      } else {
        total.words[word] = pack<Element>(sum.x, sum.y);
      }
    });
    total.store(reinterpret_cast<Element*>(to + byte));
  }
}

}  // namespace opsmith::inference::gemm
