// Flash attention's running softmax over a warp's Rows queries:
//
//   weight = base^(score - shift)        out = Σ weight · value / Σ weight
//
// Any shift gives the same quotient, so it need not follow the largest score. It is set from the first keys and raised
// only when a weight grows too large for float16. Most steps therefore find no maximum and rescale nothing, and the
// caller can start its MMA's accumulator from the shift, which saves the subtraction too.
#pragma once

#include <cfloat>

#include "common/warp_gemm.cuh"

namespace opsmith {

inline constexpr float kLog2E = 1.4426950408889634F;

// Scores that were multiplied by kLog2E along with their scale save a multiplication here, and lose about a bit.
enum class Base { kTwo, kE };

template <Base Of>
__device__ __forceinline__ float power(float exponent) {
  return quick_exp2(Of == Base::kTwo ? exponent : exponent * kLog2E);
}

// An accumulator that starts from a shift up to this keeps 15 bits after the point: plenty for 16-bit weights.
inline constexpr float kLargestFoldedShift = 256;

template <int Rows, Base Of>
class OnlineSoftmax {
 public:
  // A score is a product over `inverse_scale`, plus any biases. Unless `may_fold`, every step is the classic one.
  __device__ __forceinline__ OnlineSoftmax(bool may_fold, float inverse_scale)
      : may_fold_(may_fold), inverse_scale_(inverse_scale) {
#pragma unroll
    for (float& shift : shifts_) shift = -FLT_MAX;
  }

  // The weights of the next keys. score(start) returns their scores as a Fragment, with start(i, j) added to each
  // product. `sums`, the weighted sum of values so far, is rescaled if the shift rises. A score of -inf has no weight.
  template <class Score, class Sums>
  __device__ __forceinline__ auto weigh(Score score, Sums& sums) {
    decltype(score(starts_)) weights;
    float added[kRows];
    bool is_done = false;
    if (may_fold_ && is_shift_small_) {
      weights = score(starts_);
      is_done = !__any_sync(kAllLanes, exponentiate(weights, added) > kLargestWeight);
    }
    if (!is_done) {
      weights = score([](int /*i*/, int /*j*/) { return 0.0F; });
      raise_shifts(weights, sums);
      exponentiate(weights, added);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) totals_[i] += added[i];
    return weights;
  }

  __device__ __forceinline__ float shift(int i) const { return shifts_[i]; }

  // Σ weight of row i of a Fragment. The whole warp must call it.
  __device__ __forceinline__ float total(int i) const { return reduce_row(totals_[i], Sum{}); }

 private:
  static constexpr int kRows = Rows / 8;
  static constexpr float kLargestWeight = 0x1p14F;

  // Turns shifted scores into weights, gives this lane's sum in each row, and returns the largest of those.
  template <class Scores>
  __device__ __forceinline__ float exponentiate(Scores& scores, float (&added)[kRows]) const {
    scores.for_each([&](float& value, int i, int j) {
      value = power<Of>(value);
      added[i] = j == 0 ? value : added[i] + value;
    });
    float largest = added[0];
#pragma unroll
    for (int i = 1; i < kRows; ++i) largest = fmaxf(largest, added[i]);
    return largest;
  }

  // Raises each shift to its row's largest score, and subtracts it from the scores.
  template <class Scores, class Sums>
  __device__ __forceinline__ void raise_shifts(Scores& scores, Sums& sums) {
    float kept[kRows];
    bool is_small = true;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float raised = shifts_[i];
#pragma unroll
      for (const float value : scores.at[i]) raised = fmaxf(raised, value);
      raised = reduce_row(raised, Max{});
      kept[i] = power<Of>(shifts_[i] - raised);
      shifts_[i] = raised;
      totals_[i] *= kept[i];
      is_small = is_small && fabsf(raised) <= kLargestFoldedShift;
    }
    if (may_fold_) starts_.set([&](int i) { return -shifts_[i] * inverse_scale_; });
    is_shift_small_ = __all_sync(kAllLanes, is_small);
    scores.for_each([&](float& value, int i, int /*j*/) { value -= shifts_[i]; });
    sums.for_each([&](float& sum, int i, int /*j*/) { sum *= kept[i]; });
  }

  float shifts_[kRows];
  float totals_[kRows] = {};  // this lane's share
  RowStart<Rows> starts_;
  bool may_fold_;
  float inverse_scale_;
  bool is_shift_small_ = false;
};

}  // namespace opsmith
