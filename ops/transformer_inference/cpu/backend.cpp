// Spreads the CPU kernels over the caller's threads.
#include "backend.hpp"

#include <atomic>
#include <vector>

#include "cpu/kernels.hpp"

namespace opsmith::inference {
namespace {

const CpuKernels& kernels_for(const Context& context) { return OPSMITH_FOR_ISA(context.isa(), inference_kernels)(); }

// How many items of `cost` elements each are worth waking a thread for.
int64_t grain_for(int64_t cost) {
  constexpr int64_t kElements = 16384;
  return ceil_div(kElements, cost);
}

void attend(const Context& context, const Attention& job, const History& history) {
  const CpuKernels& kernels = kernels_for(context);
  const int64_t cost = 2 * job.queries * (history.past + job.queries) * job.heads.size;
  context.parallel_for(job.sequences * job.heads.keys, grain_for(job.queries * job.heads.size),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t index = begin; index < end; ++index)
                           kernels.append(job, history, index / job.heads.keys, index % job.heads.keys);
                       });
  context.parallel_for(job.sequences * job.heads.queries, grain_for(cost), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      kernels.attend(job, history, index / job.heads.queries, index % job.heads.queries);
  });
}

class CpuStepper : public Stepper {
 public:
  void run(const Context& context, const Stack& stack, const Step& step) override {
    const CpuKernels& kernels = kernels_for(context);
    const int64_t count = step.tokens() * stack.width();
    const Floats residuals{residual_of(stack, step, 0)};
    kernels.convert(step.x, residuals, count);
    if (float* turns = turns_of(stack, step)) {
      const int64_t size = stack.heads().size;
      for (int64_t token = 0; token < step.tokens(); ++token) {
        for (int64_t pair = 0; pair < size / 2; ++pair) step.rotary.fill(turns, size, token, pair);
      }
    }
    for (const BlockJob& job : block_jobs(stack, step)) {
      if (const auto* product = std::get_if<Projection>(&job)) {
        inference::run(context, *product);
      } else {
        attend(context, std::get<Attention>(job), step.history);
      }
    }
    inference::run(context, final_job(stack, step));
    if (step.block_inputs) kernels.convert(residuals, step.block_inputs, stack.layers() * count);
  }
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CpuStepper>(); }

int64_t backend_workspace(const Stack& /*stack*/, int64_t /*tokens*/) { return 0; }

void run(const Context& context, const Projection& job) {
  const CpuKernels& kernels = kernels_for(context);
  Projection plain = job;
  struct alignas(64) CacheLine {
    float values[16];
  };
  std::vector<CacheLine> inputs;
  if (job.norm.weight) {
    inputs.resize(static_cast<size_t>(ceil_div<int64_t>(job.tokens * job.matrices.columns(), 16)));
    plain.x = inputs.front().values;
    // Without a delta, the residual is only read.
    run(context, Normalization{job.norm, const_cast<float*>(job.x), {}, job.tokens, {inputs.data()}});
  }
  // Ranges of whole cache lines of output, which also keeps each row's sum the same for any number of threads.
  constexpr int64_t kRows = 16;
  for (int index = 0; index < job.matrices.count; ++index) {
    const Product part = plain.part(index);
    const int64_t rows = part.linear.rows;
    context.parallel_for(ceil_div(rows, kRows), grain_for(kRows * part.linear.columns * job.tokens),
                         [&](int64_t begin, int64_t end) {
                           kernels.multiply(part, begin * kRows, end * kRows < rows ? end * kRows : rows);
                         });
  }
}

void run(const Context& context, const Normalization& job) {
  const CpuKernels& kernels = kernels_for(context);
  context.parallel_for(job.tokens, grain_for(job.norm.width), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) kernels.normalize(job, token);
  });
}

void run(const Context& context, const Narrowing& job) {
  const CpuKernels& kernels = kernels_for(context);
  std::atomic<bool> exact = true;
  context.parallel_for(job.count, grain_for(1), [&](int64_t begin, int64_t end) {
    if (!kernels.narrow(job, begin, end)) exact = false;
  });
  if (!exact) *job.inexact = 1;
}

}  // namespace opsmith::inference
