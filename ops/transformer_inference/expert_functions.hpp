// The op's functions that run one job of a mixture of experts. Each checks its arguments.
#pragma once

#include "description.hpp"

namespace opsmith::inference {

int64_t route_workspace_size(const Context& context, const Tensor& logits, int64_t top_k);
void route(const Context& context, const Tensor& logits, bool normalizes, const Tensor& weights, const Tensor& slots,
           const Tensor& slot_tokens, const Tensor& ends, const Tensor& workspace);

int64_t grouped_gemm_workspace_size(const Context& context, const List<Part<ExpertMatrices>>& matrices, int64_t rows,
                                    int64_t slots);
void grouped_gemm(const Context& context, const Tensor& x, const List<Part<Norm>>& norm,
                  const List<Part<ExpertMatrices>>& matrices, const char* activation, const Tensor& slot_tokens,
                  const Tensor& ends, const Tensor& out, const Tensor& workspace);

void weighted_sum(const Context& context, const Tensor& rows, const Tensor& weights, const Tensor& slots,
                  const Tensor& residual, const Tensor& shared, const Tensor& shared_gate, const Tensor& out);

}  // namespace opsmith::inference
