// out = x * factor, on the CPU.
#include "scale.hpp"

#include <cstdint>

#include "opsmith/op.hpp"

namespace {

// Fewer elements are not worth waking a thread for.
constexpr int64_t kGrain = 32768;

void scale(const opsmith::Context& context, const opsmith::Tensor& x, const opsmith::Tensor& out, double factor) {
  check_scale(x, out);
  const float* source = x.data<float>();
  float* target = out.data<float>();
  context.parallel_for(x.count(), kGrain, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) target[index] = source[index] * static_cast<float>(factor);
  });
}

}  // namespace

OPSMITH_OP(opsmith::function<scale>("scale", kScaleSignature))
