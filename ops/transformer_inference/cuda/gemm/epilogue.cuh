// The end of every GEMM: out = activation(sums + bias) * (the gated partner's sums + bias) + residual.
//
// The tensor cores leave a token's sums spread over many warps. They are first staged in shared memory as
// [tokens][128 rows], so that a warp then reads the residual and writes the output in whole cache lines.
#pragma once

#include "common/packets.cuh"
#include "common/warp_gemm.cuh"
#include "cuda/gemm/problem.cuh"

namespace opsmith::inference::gemm {

// The XOR spreads the eight tokens of one instruction's results over the banks of shared memory.
__device__ __forceinline__ int staged_index(int token, int row) { return token * kTileRows + (row ^ (token & 6) * 4); }

// A warp's sums for 16 rows from `row` on, with four in `sums` for each 8 tokens.
template <int Count>
__device__ __forceinline__ void stage_sums(float* staged, int row, const float (&sums)[Count]) {
  float* upper = staged + staged_index(lane_index() % 4 * 2, row + lane_index() / 4);
  float* lower = staged + staged_index(lane_index() % 4 * 2, row + lane_index() / 4 + 8);
#pragma unroll
  for (int index = 0; index < Count; ++index)
    (index % 4 < 2 ? upper : lower)[(index / 4 * 8 + index % 2) * kTileRows] = sums[index];
}

// Split-K's reduction, for four staged sums: adds `count` others to them, which lie `stride` floats apart.
__device__ __forceinline__ Quad add_splits(const float* first, const float* others, int count, int stride) {
  Quad parts[kMaxSplits - 1];
  Quad sum = load_quad<true>(first, 4);
#pragma unroll
  for (int split = 0; split < kMaxSplits - 1; ++split)
    parts[split] = load_quad<true>(others + split * stride, count - split);
#pragma unroll
  for (const Quad& part : parts) sum.add(part);
  return sum;
}

// A thread's four outputs of a tile. A warp, or half of one if gated, finishes a run of neighbouring tokens at a time.
class Epilogue {
 public:
  // Reads constants only.
  __device__ __forceinline__ Epilogue(const Problem& problem, int row_tile) : problem_(problem) {
    const Matrices& matrices = problem.job.matrices;
    const Panel panel(matrices, row_tile, tile_row() / kPanelRows);
    const int row = panel.first_row + tile_row() % kPanelRows;
    output_ = panel.first_output + tile_row() % kPanelRows;
    valid_ = static_cast<int>(matrices.parts[panel.part].rows) - row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Floats bias = matrices.parts[half == 0 ? panel.part : 1].bias;
      biases_[half] = bias && (half == 0 || matrices.gated) ? load_quad<false>(bias, row, valid_) : Quad{};
    }
  }

  // Finishes `count` staged tokens, the job's from `first_token` on, with the block's first `threads` threads.
  template <int Run>
  __device__ __forceinline__ void run(const float* staged, int first_token, int count, int threads) const {
    const Projection& job = problem_.job;
    if (valid_ <= 0) return;
    const int shift = job.matrices.gated ? 4 : 5;
    const int step = (threads >> shift) * Run;
    const auto outputs = static_cast<int>(job.matrices.outputs());
    int token = static_cast<int>(threadIdx.x >> shift) * Run;
    int64_t index = int64_t{first_token + token} * outputs + output_;

    // Each run's are fetched while the run before is finished.
    Quad residuals[Run] = {};
    float unscales[Run];
    const auto fetch = [&](int first, int64_t from) {
      each<Run>([&](int item) { unscales[item] = 1; });
      if (problem_.unscales != nullptr && first < count) {
        each<Run / 4>([&](int quad) {
          const Quad loaded = load_quad<true>(problem_.unscales + first_token + first + 4 * quad, 4);
          each<4>([&](int at) { unscales[4 * quad + at] = loaded.at[at]; });
        });
      }
      if (job.residual != nullptr && problem_.vectorised) {
        const float* row = job.residual + from;
        each<Run>(
            [&](int item) { residuals[item] = load_quad_if(first + item < count, row + int64_t{item} * outputs); });
      }
    };
    fetch(token, index);
#pragma unroll 1
    for (; token < count; token += step, index += int64_t{step} * outputs) {
      const float* sums = staged + token * kTileRows;
      const int row = staged_index(token % 8, tile_row()) % kTileRows;
      const auto sum_of = [&](int item, int half) {
        Quad sum = load_quad<true>(sums + staged_index(item, row) + half * kPanelRows, 4);
        each<4>([&](int at) { sum.at[at] = sum.at[at] * unscales[item] + biases_[half].at[at]; });
        return sum;
      };
      Quad values[Run];
      each<Run>([&](int item) { values[item] = sum_of(item, 0); });
      apply(job.activation, values);
      if (job.matrices.gated) {
        each<Run>([&](int item) { values[item].multiply(sum_of(item, 1)); });
      } else if (job.residual != nullptr) {
        each<Run>([&](int item) { values[item].add(residuals[item]); });
      }
      fetch(token + step, index + int64_t{step} * outputs);
      if (!problem_.vectorised) {
        each<Run>([&](int item) {
          if (token + item < count)
            store_unaligned(job.out, job.residual, index + int64_t{item} * outputs, valid_, values[item]);
        });
        continue;
      }
      with_element(job.out.type, [&](auto element) {
        auto* to = job.out.as<decltype(element)>() + index;
        each<Run>([&](int item) { store_if(token + item < count, to + int64_t{item} * outputs, values[item]); });
      });
    }
  }

 private:
  __device__ __forceinline__ int tile_row() const {
    return (lane_index() & (problem_.job.matrices.gated ? 15 : 31)) * 4;
  }

  template <int Count, class Body>
  __device__ __forceinline__ static void each(Body body) {
#pragma unroll
    for (int index = 0; index < Count; ++index) body(index);
  }

  // The common activations are named, so that each compiles to its few instructions with no branch among them.
  template <int Run>
  __device__ __forceinline__ static void apply(Activation activation, Quad (&values)[Run]) {
    const auto to_all = [&](Activation named) {
      each<4 * Run>([&](int at) { values[at / 4].at[at % 4] = activate(named, values[at / 4].at[at % 4]); });
    };
    if (activation == Activation::kIdentity) return;
    if (activation == Activation::kSilu) return to_all(Activation::kSilu);
    if (activation == Activation::kGeluTanh) return to_all(Activation::kGeluTanh);
    each<Run>([&](int item) { values[item] = apply_any(activation, values[item]); });
  }

  __device__ __noinline__ static Quad apply_any(Activation activation, Quad quad) {
    each<4>([&](int at) { quad.at[at] = activate(activation, quad.at[at]); });
    return quad;
  }

  // Takes no branch.
  template <class Element>
  __device__ __forceinline__ static void store_if(bool valid, Element* to, const Quad& quad) {
    if constexpr (std::is_same_v<Element, float>) {
      asm volatile(
          "{ .reg .pred valid; setp.ne.u32 valid, %0, 0; @valid st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(
              uint32_t{valid}),
          "l"(to), "f"(quad.at[0]), "f"(quad.at[1]), "f"(quad.at[2]), "f"(quad.at[3])
          : "memory");
    } else {
      asm volatile("{ .reg .pred valid; setp.ne.u32 valid, %0, 0; @valid st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(
                       uint32_t{valid}),
                   "l"(to), "r"(pack<Element>(quad.at[0], quad.at[1])), "r"(pack<Element>(quad.at[2], quad.at[3]))
                   : "memory");
    }
  }

  __device__ __noinline__ static void store_unaligned(Floats out, const float* residual, int64_t index, int valid,
                                                      Quad quad) {
    if (residual != nullptr) quad.add(load_quad<false>(residual + index, valid));
    store_quad<false>(out, index, valid, quad);
  }

  const Problem& problem_;
  int output_;
  int valid_;  // how many rows the matrix has from this thread's first on
  Quad biases_[2];
};

}  // namespace opsmith::inference::gemm
