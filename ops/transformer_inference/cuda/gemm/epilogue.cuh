// The end of every GEMM: out = activation(sums + bias) * (the gated partner's sums + bias) + residual.
//
// The tensor cores leave a token's sums spread over many warps. They are first staged as [tokens][128 rows], so that a
// warp then reads the residual and writes the output in whole cache lines.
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

// A thread's four outputs of a tile, for any of its tokens. A token takes a warp, or half a warp if gated.
class Epilogue {
 public:
  // Reads constants only.
  __device__ __forceinline__ Epilogue(const Problem& problem, int row_tile) : problem_(problem) {
    const Matrices& matrices = problem.job.matrices;
    row_ = lane_index() % lanes() * 4;
    const Panel panel(matrices, row_tile, row_ / kPanelRows);
    const int row = panel.first_row + row_ % kPanelRows;
    output_ = panel.first_output + row_ % kPanelRows;
    valid_ = static_cast<int>(matrices.parts[panel.part].rows) - row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Floats bias = matrices.parts[half == 0 ? panel.part : 1].bias;
      biases_[half] = bias && (half == 0 || matrices.gated) ? load_quad<false>(bias, row, valid_) : Quad{};
    }
  }

  // Finishes the tile's tokens from `begin` up to `end`, which `threads` threads share. `sum(places, to)` fetches
  // the four sums at each of Batch staged indices: a thread has that many tokens in flight.
  template <int Batch, class Sum>
  __device__ __forceinline__ void run(int first_token, int begin, int end, int thread, int threads, Sum sum) const {
    const Projection& job = problem_.job;
    if (valid_ <= 0) return;
    end = min(end, problem_.shape.tokens - first_token);
    const int step = job.matrices.gated ? threads / 16 : threads / 32;
    const auto outputs = static_cast<int>(job.matrices.outputs());
#pragma unroll 1
    for (int first = begin + (job.matrices.gated ? thread / 16 : thread / 32); first < end; first += Batch * step) {
      // Past the end, a thread repeats its first token but stores nothing.
      const auto token = [&](int item) { return first + item * step < end ? first + item * step : first; };
      const auto index = [&](int item) { return int64_t{first_token + token(item)} * outputs + output_; };
      Quad values[Batch];
      Quad others[Batch];  // the gated partner's, or else the residual
      float unscales[Batch];
      if (job.residual != nullptr && problem_.vectorised) {
        each<Batch>([&](int item) { others[item] = load_quad<true>(job.residual + index(item), 4); });
      } else if (job.residual != nullptr) {
        each<Batch>([&](int item) { others[item] = load_quad<false>(job.residual + index(item), valid_); });
      }
      each<Batch>([&](int item) {
        unscales[item] = problem_.unscales == nullptr ? 1.0F : problem_.unscales[first_token + token(item)];
      });
      const auto gather = [&](Quad(&to)[Batch], int half) {
        int places[Batch];
        each<Batch>([&](int item) { places[item] = staged_index(token(item), row_ + half * kPanelRows); });
        sum(places, to);
        each<4 * Batch>([&](int at) {
          to[at / 4].at[at % 4] = to[at / 4].at[at % 4] * unscales[at / 4] + biases_[half].at[at % 4];
        });
      };
      gather(values, 0);
      apply(job.activation, values);
      if (job.matrices.gated) {
        gather(others, 1);
        each<Batch>([&](int item) { values[item].multiply(others[item]); });
      } else if (job.residual != nullptr) {
        each<Batch>([&](int item) { values[item].add(others[item]); });
      }
      with_element(job.out.type, [&](auto element) {
        using Element = decltype(element);
        each<Batch>([&](int item) {
          if (first + item * step < end) store(job.out.as<Element>() + index(item), values[item]);
        });
      });
    }
  }

 private:
  __device__ __forceinline__ int lanes() const { return problem_.job.matrices.gated ? 16 : 32; }

  template <int Count, class Body>
  __device__ __forceinline__ static void each(Body body) {
#pragma unroll
    for (int index = 0; index < Count; ++index) body(index);
  }

  // The common activations are named, so that each compiles to its few instructions with no branch among them.
  template <int Batch>
  __device__ __forceinline__ static void apply(Activation activation, Quad (&values)[Batch]) {
    const auto to_all = [&](auto function) {
      each<4 * Batch>([&](int at) { values[at / 4].at[at % 4] = function(values[at / 4].at[at % 4]); });
    };
    if (activation == Activation::kSilu) {
      to_all([](float x) { return activate(Activation::kSilu, x); });
    } else if (activation == Activation::kGeluTanh) {
      to_all([](float x) { return activate(Activation::kGeluTanh, x); });
    } else if (activation != Activation::kIdentity) {
      each<Batch>([&](int item) { values[item] = apply_any(activation, values[item]); });
    }
  }

  __device__ __noinline__ static Quad apply_any(Activation activation, Quad quad) {
    each<4>([&](int at) { quad.at[at] = activate(activation, quad.at[at]); });
    return quad;
  }

  template <class Element>
  __device__ __forceinline__ void store(Element* to, const Quad& quad) const {
    Packet<Element, 4> packet;
    if constexpr (std::is_same_v<Element, float>) {
      packet = reinterpret_bits<Packet<float, 4>>(quad);
    } else {
      packet = {pack<Element>(quad.at[0], quad.at[1]), pack<Element>(quad.at[2], quad.at[3])};
    }
    if (problem_.vectorised) return packet.store(to);
    each<4>([&](int at) {
      if (at < valid_) to[at] = round_to<Element>(quad.at[at]);
    });
  }

  const Problem& problem_;
  int row_;  // in the tile
  int output_;
  int valid_;  // how many rows the matrix has from this thread's first on
  Quad biases_[2];
};

// A `sum` for Epilogue::run: adds the splits' staged tiles in order. `tile(split)` is where one lies.
template <class Tile>
__device__ __forceinline__ auto sum_of_splits(int splits, Tile tile) {
  return [=](const auto& places, auto& sums) {
    constexpr int kBatch = sizeof(places) / sizeof(int);
#pragma unroll
    for (int item = 0; item < kBatch; ++item) sums[item] = load_quad<true>(tile(0) + places[item], 4);
#pragma unroll 2
    for (int split = 1; split < splits; ++split) {
#pragma unroll
      for (int item = 0; item < kBatch; ++item) sums[item].add(load_quad<true>(tile(split) + places[item], 4));
    }
  };
}

}  // namespace opsmith::inference::gemm
