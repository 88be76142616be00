// How the CPU's kernels are spread over the caller's threads.
#pragma once

#include "cpu/kernels.hpp"
#include "opsmith/op.hpp"

namespace opsmith::inference {

inline const CpuKernels& kernels_for(const Context& context) {
  return OPSMITH_FOR_ISA(context.isa(), inference_kernels)();
}

// How many items of `cost` elements each are worth waking a thread for.
inline int64_t grain_for(int64_t cost) {
  constexpr int64_t kElements = 16384;
  return ceil_div(kElements, cost);
}

template <class Body>
void for_each(const Context& context, int64_t count, int64_t cost, Body body) {
  context.parallel_for(count, grain_for(cost), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// The job's x is already normalised.
void multiply_column_major(const Context& context, const Product& job);

// `scratch` holds attention_scratch(job.heads) floats.
void attend(const Context& context, const Attention& job, const Batch& batch, float* scratch);
int64_t attention_scratch(const Heads& heads);

}  // namespace opsmith::inference
