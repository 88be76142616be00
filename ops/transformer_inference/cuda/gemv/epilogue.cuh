// A GEMV's epilogue: bias, activation, factor and residual, for the one output element that a thread owns.
#pragma once

#include "jobs.hpp"

namespace opsmith::inference {

// Each value is fetched as early as it may be, so that its latency is hidden.
class GemvEpilogue {
 public:
  // Reads constants only. A row at or past the matrix's end means that the thread owns nothing.
  __device__ __forceinline__ GemvEpilogue(const Product& job, int64_t row)
      : row_(row), bias_(row < job.linear.rows && job.linear.bias ? job.linear.bias.get(row) : 0.0F) {}

  __device__ __forceinline__ void select_token(const Product& job, int64_t token) {
    index_ = row_ < job.linear.rows && token < job.tokens ? token * job.out_stride + row_ : -1;
    residual_ = 0;
    // A plain load would be moved down to its use.
    if (owned() && job.residual != nullptr)
      asm volatile("ld.global.f32 %0, [%1];" : "=f"(residual_) : "l"(job.residual + index_) : "memory");
  }

  __device__ __forceinline__ bool owned() const { return index_ >= 0; }

  __device__ __forceinline__ void store(const Product& job, float sum) const {
    const float factor = job.factor == nullptr ? 1.0F : job.factor[index_];
    job.out.set(index_, activate(job.activation, sum + bias_) * factor + residual_);
  }

 private:
  int64_t row_;
  int64_t index_ = -1;
  float bias_;
  float residual_ = 0;
};

}  // namespace opsmith::inference
