#include <atomic>

#include "cpu/kernels.hpp"

namespace opsmith::quant {

void run_encoding(const Context& context, const FloatScheme& scheme, const Encoding& job) {
  encode_spans(context, scheme, job, OPSMITH_FOR_ISA(context.isa(), encode_span));
}

void run_decoding(const Context& context, const FloatScheme& scheme, const Decoding& job) {
  decode_spans(context, scheme, job, OPSMITH_FOR_ISA(context.isa(), decode_span));
}

void write_tensor_scale(const Context& context, const Values& values, float* tensor_scale) {
  const auto kernel = OPSMITH_FOR_ISA(context.isa(), largest_finite_bits);
  std::atomic<int32_t> largest = 0;
  for_each_span(context, 1, values.count, 1, [&](const Span& span) {
    const int32_t found = kernel(values, span);
    int32_t known = largest;
    while (found > known && !largest.compare_exchange_weak(known, found)) {
    }
  });
  *tensor_scale = reinterpret_bits<float>(largest.load()) / kLargestTwoLevel;
}

}  // namespace opsmith::quant
