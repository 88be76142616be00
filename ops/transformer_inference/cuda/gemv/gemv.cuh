// The GEMV kernels: products of a few tokens, whose time is that of reading the weights once.
#pragma once

#include "common/launch.cuh"
#include "jobs.hpp"

namespace opsmith::inference {

inline bool has_tensor_cores_for(const Launcher& launcher, const Linear& linear) {
  return linear.coded() || linear.weight.type == Type::kFloat16 ||
         (linear.weight.type == Type::kBfloat16 && launcher.gpu.architecture >= 80);
}

// Whether each of these can do the job. launch_simt_gemv can do any with row-major weights, and
// launch_column_major_gemv any other.
bool suits_preloaded_gemv(const Launcher& launcher, const Product& job);
bool suits_streamed_gemv(const Launcher& launcher, const Projection& job);
void launch_preloaded_gemv(const Launcher& launcher, const Product& job);
void launch_simt_gemv(const Launcher& launcher, const Product& job);
void launch_column_major_gemv(const Launcher& launcher, const Product& job);

// A job with a norm needs a `room` of streamed_gemv_floats.
void launch_streamed_gemv(Launcher launcher, Projection job, float* room);
int64_t streamed_gemv_floats(int64_t tokens, int64_t columns);

}  // namespace opsmith::inference
