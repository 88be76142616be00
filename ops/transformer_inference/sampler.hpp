// The op's functions that pick tokens.
#pragma once

#include "description.hpp"

namespace opsmith::inference {

inline constexpr const char* kSamplerSignature =
    "(Tensor! seen, Tensor! scratch, Tensor! status, Tensor stop_tokens, int pad_token, float temperature, int top_k, "
    "float top_p, float repetition_penalty) -> Handle";

template <bool StableSort>
Handle* make_sampler(const Context& context, const Tensor& seen, const Tensor& scratch, const Tensor& status,
                     const Tensor& stop_tokens, int64_t pad_token, double temperature, int64_t top_k, double top_p,
                     double repetition_penalty);

void sample(const Context& context, const Part<Sampling>& sampler, const Tensor& logits, const Tensor& noise,
            bool forbid_stop, const Tensor& tokens);

// The handle's job, for these logits.
Sampling sampling_for(const Part<Sampling>& sampling, const Context& context, const Tensor& logits);

}  // namespace opsmith::inference
