#pragma once

#include "backend.hpp"
#include "common/isa_dispatch.hpp"
#include "common/quant/cpu_spans.hpp"

namespace opsmith {

OPSMITH_DECLARE_FOR_EACH_ISA(void encode_span(const quant::FloatScheme& scheme, const quant::Encoding& job,
                                              const quant::Span& span);
                             void decode_span(const quant::FloatScheme& scheme, const quant::Decoding& job,
                                              const quant::Span& span);
                             int32_t largest_finite_bits(const quant::Values& values, const quant::Span& span);)

}  // namespace opsmith
