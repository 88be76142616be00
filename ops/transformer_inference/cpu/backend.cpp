// Spreads the CPU kernels over the caller's threads.
#include "backend.hpp"

#include <algorithm>
#include <vector>

#include "cpu/spreading.hpp"

namespace opsmith::inference {
namespace {

void fill_turns(const Stack& stack, const Step& step) {
  float* turns = turns_of(stack, step);
  const int64_t size = stack.heads().size;
  for (int64_t token = 0; turns != nullptr && token < step.tokens(); ++token) {
    for (int64_t pair = 0; pair < size / 2; ++pair) step.rotary.fill(turns, size, token, pair);
  }
}

// Outputs [begin, end) of each token. A gate's rows and those that it multiplies stay on one thread.
void project(const CpuKernels& kernels, const Projection& job, int64_t begin, int64_t end) {
  int64_t first = 0;
  for (int index = 0; index < job.matrices.count; ++index) {
    const int64_t rows = job.matrices.parts[index].rows;
    if (begin < first + rows && end > first)
      kernels.multiply(job.part(index), std::max<int64_t>(begin - first, 0), std::min(end - first, rows));
    if (!job.matrices.gated) first += rows;
  }
}

// Shares out `rows` rows of the job's row-major weights, in whole tiles.
template <class Body>
void for_rows(const Context& context, int64_t rows, const Projection& job, Body body) {
  context.parallel_for(ceil_div<int64_t>(rows, kTileRows), grain_for(kTileRows * job.matrices.columns() * job.tokens),
                       [&](int64_t begin, int64_t end) { body(begin * kTileRows, std::min(end * kTileRows, rows)); });
}

class CpuStepper : public Stepper {
 public:
  StepPath run(const Context& context, const Stack& stack, const Step& step) override {
    const CpuKernels& kernels = kernels_for(context);
    const int64_t count = step.tokens() * stack.width();
    const Floats residuals{residual_of(stack, step, 0)};
    kernels.convert(step.x, residuals, count);
    fill_turns(stack, step);
    float* scratch = step.workspace + WorkspaceLayout(stack, step.tokens()).backend;
    for (const BlockJob& job : block_jobs(stack, step)) {
      if (const auto* product = std::get_if<Projection>(&job)) {
        inference::run(context, *product);
      } else {
        attend(context, std::get<Attention>(job), step.history, scratch);
      }
    }
    inference::run(context, final_job(stack, step));
    if (step.block_inputs) kernels.convert(residuals, step.block_inputs, stack.layers() * count);
    return StepPath::kCpu;
  }
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CpuStepper>(); }

int64_t backend_workspace(const Stack& stack, int64_t /*tokens*/) { return attention_scratch(stack.heads()); }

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
  const Linear* parts = job.matrices.parts;
  if (std::none_of(parts, parts + job.matrices.count, [](const Linear& part) { return part.column_major; }))
    return for_rows(context, job.matrices.outputs(), plain,
                    [&](int64_t begin, int64_t end) { project(kernels, plain, begin, end); });
  for (int index = 0; index < job.matrices.count; ++index) {
    const Product part = plain.part(index);
    if (part.linear.column_major) {
      multiply_column_major(context, part);
    } else {
      for_rows(context, part.linear.rows, plain,
               [&](int64_t begin, int64_t end) { kernels.multiply(part, begin, end); });
    }
  }
}

void run(const Context& context, const Normalization& job) {
  const CpuKernels& kernels = kernels_for(context);
  for_each(context, job.tokens, job.norm.width, [&](int64_t token) { kernels.normalize(job, token); });
}

}  // namespace opsmith::inference
