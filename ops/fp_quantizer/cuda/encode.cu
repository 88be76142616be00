#include "backend.hpp"
#include "common/quant/encode.cuh"
#include "cuda/octets.cuh"

namespace opsmith::quant {

void run_encoding(const Context& context, const FloatScheme& scheme, const Encoding& job) {
  with_codec(scheme,
             [&](const auto& codec) { launch_encoding(static_cast<cudaStream_t>(context.stream()), codec, job); });
}

}  // namespace opsmith::quant
