// The op's functions that pick tokens.
#pragma once

#include "buffers.hpp"
#include "description.hpp"

namespace opsmith::inference {

inline constexpr const char* kSamplingSignature =
    "(Tensor settings, Tensor streams, Tensor? noise, Tensor? mark_starts, Tensor? marks, Tensor? previous, "
    "bool stable_sort, Tensor! scratch, Tensor! picks, Tensor!? top_tokens, Tensor!? top_logprobs) -> Handle";

int64_t sampling_scratch_size(const Context& context, int64_t rows, int64_t vocabulary);

Handle* make_sampling(const Context& context, const Tensor& settings, const Tensor& streams, const Tensor& noise,
                      const Tensor& mark_starts, const Tensor& marks, const Tensor& previous, bool stable_sort,
                      const Tensor& scratch, const Tensor& picks, const Tensor& top_tokens, const Tensor& top_logprobs);

// The job of a handle from make_sampling, for these logits. On the CPU it checks the values in the handle's tensors.
Sampling sampling_for(const Part<Sampling>& sampling, const Context& context, const Tensor& logits);

void sample_logits(const Context& context, const Part<Sampling>& sampling, const Tensor& logits);

inline constexpr const char* kSamplerSignature =
    "(Tensor! seen, Tensor! scratch, Tensor! status, Tensor stop_tokens, int pad_token, float temperature, int top_k, "
    "float top_p, float repetition_penalty) -> Handle";

template <bool StableSort>
Handle* make_sampler(const Context& context, const Tensor& seen, const Tensor& scratch, const Tensor& status,
                     const Tensor& stop_tokens, int64_t pad_token, double temperature, int64_t top_k, double top_p,
                     double repetition_penalty);

void sample(const Context& context, const Part<Sampling>& sampler, const Tensor& logits, const Tensor& noise,
            bool forbid_stop, const Tensor& tokens);

}  // namespace opsmith::inference
