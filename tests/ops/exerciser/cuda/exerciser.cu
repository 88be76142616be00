// An op that reports where it was run, so that tests can see the stream and the device of a call.
#include <cuda_runtime.h>

#include <cstdint>

#include "opsmith/op.hpp"

namespace {

using opsmith::Context;
using opsmith::Tensor;
using opsmith::Type;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw opsmith::OpError(OPSMITH_FAILED, cudaGetErrorString(status));
}

__global__ void scale_kernel(const float* x, float* out, int64_t count, float factor) {
  for (int64_t index = threadIdx.x; index < count; index += blockDim.x) out[index] = x[index] * factor;
}

class Scaler : public opsmith::Handle {
 public:
  Scaler(const Tensor& x, const Tensor& out)
      : x_(x.has_type(Type::kFloat32).is_contiguous().data<float>()),
        out_(out.has_type(Type::kFloat32).has_shape_of(x).is_contiguous().data<float>()),
        count_(x.count()) {}

  void launch(const Context& context, double factor) const {
    scale_kernel<<<1, 256, 0, static_cast<cudaStream_t>(context.stream())>>>(x_, out_, count_,
                                                                             static_cast<float>(factor));
    check(cudaGetLastError());
  }

 private:
  const float* x_;
  float* out_;
  int64_t count_;
};

void scale(const Context& context, const Tensor& x, const Tensor& out, double factor) {
  Scaler(x, out).launch(context, factor);
}

Scaler* make_scaler(const Context& /*context*/, const Tensor& x, const Tensor& out) { return new Scaler(x, out); }

void run_scaler(const Context& context, const Scaler& scaler, double factor) { scaler.launch(context, factor); }

int64_t stream_for(const Context& context, const Tensor& /*x*/) { return reinterpret_cast<intptr_t>(context.stream()); }

int64_t stream_of(const Context& context, const Scaler& /*scaler*/) {
  return reinterpret_cast<intptr_t>(context.stream());
}

int64_t current_device_for(const Context& /*context*/, const Tensor& /*x*/) {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

}  // namespace

OPSMITH_OP(opsmith::function<scale>("scale", "(Tensor x, Tensor! out, float factor)"),
           opsmith::function<make_scaler>("make_scaler", "(Tensor x, Tensor! out) -> Handle"),
           opsmith::function<run_scaler>("run_scaler", "(Handle scaler, float factor)"),
           opsmith::function<stream_for>("stream_for", "(Tensor x) -> int"),
           opsmith::function<stream_of>("stream_of", "(Handle scaler) -> int"),
           opsmith::function<current_device_for>("current_device_for", "(Tensor x) -> int"))
