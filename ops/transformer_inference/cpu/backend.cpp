// Spreads the CPU kernels over the caller's threads.
#include "backend.hpp"

#include <algorithm>
#include <span>

#include "cpu/parallel.hpp"

namespace opsmith::inference {
namespace {

// Runs the jobs of one step.
struct StepJobs {
  const Context& context;
  const Step& step;
  Scratch& scratch;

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

  void operator()(const Projection& job) const { project(context, job, step.type, scratch); }

  void operator()(const GroupedProjection& job) const { project(context, job, step.type, scratch); }
  void operator()(const Routing& job) const { run(context, job, nullptr); }

  void operator()(const Attention& job) const { attend(context, job, step.batches[job.batch], scratch); }

  // Beside 16-bit logits, the head reads the hidden state that a dense step would have returned. So the two give the
  // same logits, and one seed the same tokens.
  void operator()(const Normalization& job) const {
    run(context, job);
    if (step.row_count == 0 || job.out.data == step.hidden.data) return;
    with_element(step.logits.type, [&](auto element) {
      for (float& value : std::span(job.out.as<float>(), static_cast<size_t>(job.tokens * job.norm.width)))
        value = widen(round_to<decltype(element)>(value));
    });
  }

  void operator()(const NormedResidual& job) const {
    const int64_t width = job.norm.width;
    float* normed = scratch.normed.reserve(job.tokens * width);
    const Normalization first{job.norm, const_cast<float*>(job.x), {}, job.tokens, {normed}};
    const CpuKernels& kernels = kernels_for(context);
    for_each(context, job.tokens, width, [&](int64_t token) {
      kernels.normalize(first, token);
      for (int64_t index = token * width; index < (token + 1) * width; ++index)
        job.out[index] = job.residual[index] + job.scale * normed[index];
    });
  }

  void operator()(const SoftCap& job) const {
    constexpr int64_t kPiece = 1024;
    constexpr int64_t kTanhCost = 16;
    for_each(context, ceil_div(job.count, kPiece), kPiece * kTanhCost, [&](int64_t piece) {
      for (int64_t index = piece * kPiece; index < std::min(job.count, (piece + 1) * kPiece); ++index) job.apply(index);
    });
  }

  void operator()(const ColumnGather& job) const {
    const float* x = job.x;
    if (job.norm.weight) {
      float* normed = scratch.normed.reserve(job.tokens * job.columns);
      run(context, Normalization{job.norm, const_cast<float*>(job.x), {}, job.tokens, {normed}});
      x = normed;
    }
    for_each(context, job.tokens, job.columns, [&](int64_t token) {
      for (int64_t column = 0; column < job.columns; ++column)
        job.store(token, column, x[token * job.columns + job.source_of(column)]);
    });
  }

  void operator()(const Conversion& job) const {
    kernels_for(context).convert({const_cast<float*>(job.from)}, job.to, job.count);
  }

  void operator()(const RowGather& job) const {
    for (int64_t row = 0; row < job.row_count; ++row)
      std::copy_n(job.from + job.rows[row] * job.width, job.width, job.to + row * job.width);
  }

  void operator()(const auto& job) const { run(context, job); }
};

class CpuStepper : public Stepper {
 public:
  StepPath run(const Context& context, const Stack& stack, const Step& step) override {
    Scratch scratch;
    const StepJobs runner{context, step, scratch};
    for (const Job& job : jobs_of(stack, step)) std::visit(runner, job);
    return StepPath::kCpu;
  }
};

}  // namespace

std::unique_ptr<Stepper> make_stepper() { return std::make_unique<CpuStepper>(); }

int architecture_of(const Context& /*context*/) { return 0; }

int64_t backend_workspace(const Stack& /*stack*/, int64_t /*tokens*/, int64_t /*rows*/) { return 0; }

int64_t backend_workspace(const Matrices& /*matrices*/, int64_t /*tokens*/) { return 0; }

int64_t backend_workspace(const ExpertMatrices& /*matrices*/, int64_t /*x_rows*/, int64_t /*slots*/) { return 0; }

int64_t routing_workspace(int64_t /*tokens*/, int32_t /*experts*/, int32_t /*top_k*/) { return 0; }

void store_offsets(const Context& /*context*/, std::span<const int64_t> offsets, int64_t* table) {
  std::ranges::copy(offsets, table);
}

void run(const Context& context, const Normalization& job) {
  const CpuKernels& kernels = kernels_for(context);
  for_each(context, job.tokens, job.norm.width, [&](int64_t token) { kernels.normalize(job, token); });
}

}  // namespace opsmith::inference
