// Spreads the CPU kernels over the caller's threads.
#include "backend.hpp"

#include <algorithm>
#include <vector>

#include "cpu/spreading.hpp"

namespace opsmith::inference {
namespace {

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

// Runs the jobs of one step.
struct StepJobs {
  const Context& context;
  const Step& step;
  float* scratch;

  void operator()(const Embedding& job) const {
    for_each(context, job.tokens, job.width, [&](int64_t token) {
      const int64_t row = job.row_of(token);
      for (int64_t column = 0; column < job.width; ++column)
        job.out[token * job.width + column] = job.value(token, row, column);
    });
  }

  void operator()(const RopeTable& job) const {
    constexpr int64_t kSineCost = 16;
    for_each(context, job.tokens, job.size * kSineCost, [&](int64_t token) {
      for (int64_t pair = 0; pair < job.size / 2; ++pair) job.fill(token, pair);
    });
  }

  void operator()(const Attention& job) const { attend(context, job, step.batches[job.batch], scratch); }

  void operator()(const Conversion& job) const {
    kernels_for(context).convert({const_cast<float*>(job.from)}, job.to, job.count);
  }

  void operator()(const auto& job) const { run(context, job); }
};

class CpuStepper : public Stepper {
 public:
  StepPath run(const Context& context, const Stack& stack, const Step& step) override {
    const StepJobs runner{context, step, step.workspace + WorkspaceLayout(stack, step.tokens()).backend};
    for (const Job& job : jobs_of(stack, step)) std::visit(runner, job);
    return StepPath::kCpu;
  }
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CpuStepper>(); }

int64_t backend_workspace(const Stack& stack, int64_t /*tokens*/, int64_t /*rows*/) {
  return attention_scratch(stack.heads());
}

void run(const Context& context, const Projection& job) {
  const CpuKernels& kernels = kernels_for(context);
  Projection plain = job;
  struct alignas(64) CacheLine {
    float values[16];
  };
  std::vector<CacheLine> inputs;
  if (job.norm.weight) {
    inputs.resize(static_cast<size_t>(ceil_div<int64_t>(job.tokens * job.matrices.columns(), 16)));
    plain.x = {inputs.data()};
    // Without a delta, the residual is only read.
    run(context, Normalization{job.norm, job.x.as<float>(), {}, job.tokens, {inputs.data()}});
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
