// The op's functions that describe a mixture of experts. Each checks its arguments and returns a handle.
#pragma once

#include "description.hpp"

namespace opsmith::inference {

Handle* expert_matrices(const Context& context, const UnalignedTensor& weight, const UnalignedTensor& bias);
Handle* quantized_expert_matrices(const Context& context, const char* format, const Tensor& codes, const Tensor& scales,
                                  int64_t columns, const UnalignedTensor& bias);
Handle* separate_expert_matrices(const Context& context, const List<Part<Linear>>& matrices, const Tensor& offsets);
Handle* experts_of(const Context& context, const Part<Norm>& norm, const Part<Linear>& router,
                   const List<Part<ExpertMatrices>>& up, const Part<ExpertMatrices>& down, const char* activation,
                   int64_t top_k, bool normalizes);
Handle* with_shared_expert(const Context& context, const Part<MlpLayer>& experts, const List<Part<Linear>>& up,
                           const Part<Linear>& down, const Part<Linear>& gate);

// The matrices of one grouped product: a list of one, or of a gate and the one that it multiplies.
ExpertMatrices joined(const Context& context, const List<Part<ExpertMatrices>>& parts, const char* name);

// Both check a count and return it.
int32_t expert_count(int64_t experts);
int32_t top_k_of(int64_t top_k, int32_t experts);

}  // namespace opsmith::inference
