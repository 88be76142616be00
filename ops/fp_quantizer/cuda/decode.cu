#include "backend.hpp"
#include "common/quant/decode.cuh"
#include "cuda/octets.cuh"

namespace opsmith::quant {

void run_decoding(const Context& context, const FloatScheme& scheme, const Decoding& job) {
  with_codec(scheme,
             [&](const auto& codec) { launch_decoding(static_cast<cudaStream_t>(context.stream()), codec, job); });
}

}  // namespace opsmith::quant
