#include "cpu/kernels.hpp"

#include "common/quant/cpu_loops.hpp"

namespace opsmith::OPSMITH_ISA {

void encode_span(const quant::FloatScheme& scheme, const quant::Encoding& job, const quant::Span& span) {
  with_codec(scheme, [&](const auto& codec) { SpanEncoder(codec, job, span).run(); });
}

void decode_span(const quant::FloatScheme& scheme, const quant::Decoding& job, const quant::Span& span) {
  with_codec(scheme, [&](const auto& codec) { decode_with(codec, job, span); });
}

int32_t largest_finite_bits(const quant::Values& values, const quant::Span& span) {
  alignas(64) float window[kWindow];
  quant::Extremes extremes{.high = 0};
  for (int64_t first = span.begin; first < span.end; first += kWindow) {
    const int count = static_cast<int>(std::min<int64_t>(kWindow, span.end - first));
    read_window(values.array, values.layout, first, count, window);
    extremes =
        with_keys<false>(extremes, window, count, [](auto value) { return quant::finite_magnitude_bits(value); });
  }
  return extremes.high;
}

}  // namespace opsmith::OPSMITH_ISA
