#pragma once

#include "backend.hpp"
#include "common/isa_dispatch.hpp"
#include "common/quant/cpu_spans.hpp"

namespace opsmith {

OPSMITH_DECLARE_FOR_EACH_ISA(void encode_span(const quant::IntegerScheme& scheme, const quant::Encoding& job,
                                              const quant::Span& span);
                             void decode_span(const quant::IntegerScheme& scheme, const quant::Decoding& job,
                                              const quant::Span& span);)

}  // namespace opsmith
