// The end of every GEMM: out = activation(sums + bias) * (the gated partner's sums + bias) + residual.
#pragma once

#include "cuda/gemm/staged_sums.cuh"
#include "cuda/gemm/tile_constants.cuh"

namespace opsmith::inference::gemm {

inline constexpr int kRun = 4;  // neighbouring tokens that a thread finishes together

// The blocks of a wave all read their residuals at once, so those are best in the L2 cache by then.
__device__ __forceinline__ void prefetch_residual(const Projection& job, const TileIndex& tile, int begin, int end,
                                                  int thread, int threads) {
  const int64_t outputs = job.matrices.parts[0].rows;
  const int output = tile.row_tile * kTileRows + thread % 4 * 32;
  if (job.residual == nullptr || output >= outputs) return;
#pragma unroll 1
  for (int token = begin + thread / 4; token < end; token += threads / 4)
    prefetch_to_l2(job.residual + (tile.first_token + token) * outputs + output);
}

// A thread has four rows of a tile. A warp, or half of one if gated, finishes a run of tokens at a time.
//
// One loop does any job. But few warps run it, so each branch and each wait for memory counts. If `IsSpecialised`, the
// usual jobs of a 16-bit model have loops of their own, and the residual is read further ahead.
template <bool IsSpecialised>
class Epilogue {
 public:
  // `warps` warps share the tokens. It starts to read the residual, and needs no sums yet.
  __device__ __forceinline__ Epilogue(const Problem& problem, const TileConstants& constants, int warp, int warps)
      : problem_(problem), constants_(constants), outputs_(static_cast<int>(problem.job.matrices.outputs())) {
    const int gated = problem.job.matrices.gated ? 1 : 0;
    row_ = lane_index() * 4 & (kTileRows - 1) >> gated;
    // The shuffles tell the compiler that the lanes agree.
    first_ = __shfl_sync(kAllLanes, constants.begin, 0) + (warp * kRun << gated);
    end_ = __shfl_sync(kAllLanes, constants.end, 0);
    step_ = warps * kRun << gated;
    token_ = first_ + (gated & lane_index() / 16) * kRun;
    const auto panel = constants.panels[row_ / kPanelRows];
    rows_left_ = panel.rows_left - row_ % kPanelRows;
    own_end_ = rows_left_ > 0 ? end_ : 0;
    index_ = int64_t{constants.first_token + token_} * outputs_ + panel.first_output + row_ % kPanelRows;
    if (problem.job.residual != nullptr && problem.vectorised)
      unrolled<kAhead>([&](int runs) { fetch_residuals(residuals_[runs], runs); });
  }

  __device__ __forceinline__ void run(const char* staged) {
    if constexpr (IsSpecialised) {
      const auto in_type = [&]<class Element>(Element) {
        const Ending ending = problem_.ending;
        if (ending == Ending::kResidual) return loop<Element, Ending::kResidual>(staged);
        if (ending == Ending::kWidened) return loop<Element, Ending::kWidened>(staged);
        if (ending == Ending::kGated) return loop<Element, Ending::kGated>(staged);
        loop<Element, Ending::kActivated>(staged);
      };
      if (problem_.ending != Ending::kAny)
        return problem_.inputs.type == Type::kFloat16 ? in_type(Float16{}) : in_type(Bfloat16{});
    }
    loop<void, Ending::kAny>(staged);
  }

 private:
  static constexpr int kAhead = IsSpecialised ? 3 : 1;  // runs of the residual
  using Quads = Quad[kRun];

  template <class Element, Ending How>
  __device__ __forceinline__ void loop(const char* staged) {
    constexpr int kUnrolled = How == Ending::kResidual ? kAhead : 1;
#pragma unroll 1
    while (first_ < end_) {
#pragma unroll
      for (int run = 0; run < kUnrolled && (run == 0 || first_ < end_); ++run) {
        finish_run<Element, How>(staged, residuals_[run], kUnrolled);
        first_ += step_;
        token_ += step_;
        index_ += int64_t{step_} * outputs_;
      }
    }
  }

  template <class Element, Ending How>
  __device__ __forceinline__ void finish_run(const char* staged, Quads& residuals, int ahead) {
    constexpr bool kIsAny = How == Ending::kAny;
    const Projection& job = problem_.job;
    Quads values;
    load_biased<Element>(values, staged, row_);
    if constexpr (kIsAny) {
      if (const Logistic gate = logistic_of(job.activation); gate.linear != 0) {
        apply(gate, values);
      } else if (job.activation != Activation::kIdentity) {
        unrolled<kRun>([&](int item) { values[item] = apply_any(job.activation, values[item]); });
      }
    } else if constexpr (How == Ending::kGated || How == Ending::kActivated) {
      if (How == Ending::kGated || job.activation != Activation::kIdentity) apply(logistic_of(job.activation), values);
    }
    if (kIsAny ? job.matrices.gated : How == Ending::kGated) {
      Quads partners;
      load_biased<Element>(partners, staged, row_ + kPanelRows);
      unrolled<kRun>([&](int item) { values[item].multiply(partners[item]); });
    } else if (kIsAny ? job.residual != nullptr && problem_.vectorised : How == Ending::kResidual) {
      unrolled<kRun>([&](int item) { values[item].add(residuals[item]); });
      fetch_residuals(residuals, ahead);
    }
    if constexpr (!kIsAny) {
      store(job.out.as<std::conditional_t<How == Ending::kResidual || How == Ending::kWidened, float, Element>>(),
            values);
      if (std::is_same_v<Element, Bfloat16> && How == Ending::kResidual && problem_.next_norm.weight)
        start_next_norm(values);
    } else if (problem_.vectorised) {
      with_element(job.out.type, [&](auto element) { store(job.out.as<decltype(element)>(), values); });
      if (!IsSpecialised && problem_.next_norm.weight) start_next_norm(values);
    } else {
      unrolled<kRun>([&](int item) {
        if (has(token_, item))
          store_unaligned(job.out, job.residual, index_ + int64_t{item} * outputs_, rows_left_, values[item]);
      });
    }
  }

  template <class Body>
  __device__ __forceinline__ static void each(Body body) {
    unrolled<4 * kRun>([&](int index) { body(index / 4, index % 4); });
  }

  __device__ __forceinline__ bool has(int token, int item) const { return own_end_ - token > item; }

  // The run's sums for four rows, times their tokens' factors, plus the biases. `Element` is void if not known.
  template <class Element>
  __device__ __forceinline__ void load_biased(Quads& sums, const char* staged, int row) const {
    // A run that lies past the end reads the warp's first again.
    const int token = token_ < end_ ? token_ : first_;
    const auto load = [&]<class Staged>(Staged) {
      unrolled<kRun>([&](int item) {
        // Since `token` is a multiple of 4, an item's swizzle differs from the first's by a constant.
        const int index =
            (staged_index<Staged>(token, row) ^ staged_index<Staged>(item, 0) % kTileRows) + item * kTileRows;
        const auto packet = Packet<Staged, 4>::load(reinterpret_cast<const Staged*>(staged) + index);
        if constexpr (sizeof(Staged) == 4) {
          sums[item] = reinterpret_bits<Quad>(packet);
        } else {
          const float2 low = unpack<Staged>(packet.words[0]);
          const float2 high = unpack<Staged>(packet.words[1]);
          sums[item] = {low.x, low.y, high.x, high.y};
        }
      });
    };
    if constexpr (std::is_void_v<Element>) {
      with_element(problem_.staged_type(), load);
    } else {
      load(Element{});
    }
    const Quad factors = load_quad<true>(constants_.factors + token, 4);
    const Quad biases = load_quad<true>(constants_.biases + row, 4);
    each([&](int item, int at) { sums[item].at[at] = sums[item].at[at] * factors.at[item] + biases.at[at]; });
  }

  __device__ __forceinline__ void fetch_residuals(Quads& residuals, int runs_ahead) const {
    const float* from = problem_.job.residual + index_ + int64_t{runs_ahead * step_} * outputs_;
    unrolled<kRun>([&](int item) {
      auto& [a, b, c, d] = residuals[item].at;
      asm volatile("{ .reg .pred has; setp.ne.u32 has, %5, 0; @has ld.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                   : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
                   : "l"(from + int64_t{item} * outputs_), "r"(uint32_t{has(token_ + runs_ahead * step_, item)})
                   : "memory");
    });
  }

  __device__ __forceinline__ static void apply(Logistic gate, Quads& values) {
    constexpr float kLog2E = 1.4426950409F;
    each([&](int item, int at) {
      float& x = values[item].at[at];
      float sigmoid = 1 + quick_exp2((-kLog2E * gate.cubic * x * x - kLog2E * gate.linear) * x);
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
      x *= sigmoid;
    });
  }

  __device__ __noinline__ static Quad apply_any(Activation activation, Quad quad) {
    unrolled<4>([&](int at) { quad.at[at] = activate(activation, quad.at[at]); });
    return quad;
  }

  // Takes no branch.
  template <class Element>
  __device__ __forceinline__ void store(Element* out, const Quads& values) const {
    unrolled<kRun>([&](int item) {
      const auto& [a, b, c, d] = values[item].at;
      Element* to = out + index_ + int64_t{item} * outputs_;
      if constexpr (std::is_same_v<Element, float>) {
        asm volatile("{ .reg .pred has; setp.ne.u32 has, %0, 0; @has st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                         uint32_t{has(token_, item)}),
                     "l"(to), "f"(a), "f"(b), "f"(c), "f"(d)
                     : "memory");
      } else {
        asm volatile("{ .reg .pred has; setp.ne.u32 has, %0, 0; @has st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(
                         uint32_t{has(token_, item)}),
                     "l"(to), "r"(pack<Element>(a, b)), "r"(pack<Element>(c, d))
                     : "memory");
      }
    });
  }

  __device__ __noinline__ static void store_unaligned(Floats out, const float* residual, int64_t index, int valid,
                                                      Quad quad) {
    if (residual != nullptr) quad.add(load_quad<false>(residual + index, valid));
    store_quad<false>(out, index, valid, quad);
  }

  __device__ __forceinline__ void start_next_norm([[maybe_unused]] Quads& values) const {
#if __CUDA_ARCH__ >= 800
    const Quad weights = load_quad<true>(constants_.next_norm_weights + row_, 4);
    float squares[kRun];
    unrolled<kRun>([&](int item) {
      squares[item] = rows_left_ > 0 ? values[item].dot(values[item]) : 0;
      values[item].multiply(weights);
    });
    store(problem_.next_norm.weighted, values);
    constexpr int kItemLanes = kWarpSize / kRun;
    const float sum = sum_one_each(squares);
    const int token = token_ + lane_index() / kItemLanes;
    if (token < end_ && lane_index() % kItemLanes == 0)
      problem_.next_norm.squares[constants_.row_tile * problem_.shape.tokens + constants_.first_token + token] = sum;
#endif
  }

  const Problem& problem_;
  const TileConstants& constants_;
  int outputs_;
  int row_;  // in the tile
  int rows_left_;
  int first_;  // of the warp's tokens
  int token_;  // of the thread's
  int step_;
  int end_;
  int own_end_;    // 0 if the thread's rows lie past the matrix
  int64_t index_;  // of the run's first output
  Quads residuals_[kAhead] = {};
};

}  // namespace opsmith::inference::gemm
