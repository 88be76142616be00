#include "backend.hpp"
#include "common/quant/decode.cuh"
#include "common/quant/encode.cuh"

namespace opsmith::quant {

void run_encoding(const Context& context, const IntegerScheme& scheme, const Encoding& job) {
  with_codec(scheme,
             [&](const auto& codec) { launch_encoding(static_cast<cudaStream_t>(context.stream()), codec, job); });
}

void run_decoding(const Context& context, const IntegerScheme& scheme, const Decoding& job) {
  with_codec(scheme,
             [&](const auto& codec) { launch_decoding(static_cast<cudaStream_t>(context.stream()), codec, job); });
}

}  // namespace opsmith::quant
