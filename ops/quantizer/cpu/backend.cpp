#include "cpu/kernels.hpp"

namespace opsmith::quant {

void run_encoding(const Context& context, const IntegerScheme& scheme, const Encoding& job) {
  encode_spans(context, scheme, job, OPSMITH_FOR_ISA(context.isa(), encode_span));
}

void run_decoding(const Context& context, const IntegerScheme& scheme, const Decoding& job) {
  decode_spans(context, scheme, job, OPSMITH_FOR_ISA(context.isa(), decode_span));
}

}  // namespace opsmith::quant
