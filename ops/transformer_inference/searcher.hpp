// The op's functions for classifier-free guidance and beam search.
#pragma once

#include "description.hpp"

namespace opsmith::inference {

void guide(const Context& context, const Tensor& logits, double scale, bool normalizes, const Tensor& scores);

void filter_logits(const Context& context, const Part<Sampling>& sampling, const Tensor& logits, bool normalizes,
                   int64_t min_kept, const Tensor& scores);

void extend_beams(const Context& context, const Tensor& scores, const Tensor& beam_scores, const Tensor& noise,
                  const Tensor& stop_tokens, const Tensor& candidates, const Tensor& totals, const Tensor& survivors);

void fork_pages(const Context& context, const Tensor& cache, const Tensor& parents, const Tensor& pasts,
                const Tensor& parent_table, const Tensor& page_table);

}  // namespace opsmith::inference
