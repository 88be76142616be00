#include "cpu/kernels.hpp"

#include "common/quant/cpu_loops.hpp"

namespace opsmith::OPSMITH_ISA {

void encode_span(const quant::IntegerScheme& scheme, const quant::Encoding& job, const quant::Span& span) {
  with_codec(scheme, [&](const auto& codec) { SpanEncoder(codec, job, span).run(); });
}

void decode_span(const quant::IntegerScheme& scheme, const quant::Decoding& job, const quant::Span& span) {
  with_codec(scheme, [&](const auto& codec) { decode_with(codec, job, span); });
}

}  // namespace opsmith::OPSMITH_ISA
