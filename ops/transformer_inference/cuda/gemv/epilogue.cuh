// The GEMV's epilogue: activation, gate and residual, for four neighbouring outputs of a token.
#pragma once

#include "common/mma.cuh"
#include "common/packets.cuh"
#include "jobs.hpp"

namespace opsmith::inference::gemv {

struct Epilogue {
  Floats out;  // [tokens, count]
  const float* residual = nullptr;
  int count = 0;
  Activation activation = Activation::kIdentity;
  bool gated = false;
  bool vectorised = false;  // whether any four from a multiple of four on can be moved as one vector
  float scale = 1;

  // Starts to load the residual where that is one vector. Zeros otherwise, or unless `valid`.
  __device__ __forceinline__ Quad fetch_residual(int64_t index, bool valid) const {
    return load_quad_if(valid && vectorised && residual != nullptr, residual + index);
  }

  // `sums` have their biases. The second counts only beside a gate. `added` is from fetch_residual.
  __device__ __forceinline__ Quad apply(const Quad (&sums)[2], const Quad& added) const {
    Quad values = sums[0];
    if (activation == Activation::kSilu) {
#pragma unroll
      for (float& value : values.at) value = activate(Activation::kSilu, value);
    } else if (activation == Activation::kGeluTanh) {
#pragma unroll
      for (float& value : values.at) value = activate(Activation::kGeluTanh, value);
    } else if (activation != Activation::kIdentity) {
#pragma unroll 1
      for (int turn = 0; turn < 4; ++turn)
        values = {values.at[1], values.at[2], values.at[3], activate(activation, values.at[0])};
    }
    if (gated) values.multiply(sums[1]);
#pragma unroll
    for (int index = 0; index < 4; ++index) values.at[index] = values.at[index] * scale + added.at[index];
    return values;
  }

  __device__ __forceinline__ void store_vector(int64_t index, const Quad& values) const {
    if (out.type == Type::kFloat32) return store_quad<true>({out.data}, index, 4, values);
    const auto rounded = [&]<class Element>(Element) {
      return uint2{pack<Element>(values.at[0], values.at[1]), pack<Element>(values.at[2], values.at[3])};
    };
    *reinterpret_cast<uint2*>(out.as<Float16>() + index) =
        out.type == Type::kFloat16 ? rounded(Float16{}) : rounded(Bfloat16{});
  }

  // The first `valid` of what `apply` gave.
  __device__ __forceinline__ void store(int64_t index, int valid, Quad values) const {
    if (vectorised) return store_vector(index, values);
#pragma unroll 1
    for (const int64_t end = index + min(valid, 4); index < end; ++index) {
      out.set(index, values.at[0] + (residual == nullptr ? 0.0F : residual[index]));
      values = {values.at[1], values.at[2], values.at[3]};
    }
  }
};

}  // namespace opsmith::inference::gemv
