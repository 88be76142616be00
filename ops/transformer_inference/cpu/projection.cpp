// Chooses a matrix kernel for a projection, and shares its outputs among threads.
#include "cpu/projection.hpp"

#include <algorithm>

#include "backend.hpp"

namespace opsmith::inference {
namespace {

// Longer inputs are taken in passes, which bounds the scratch memory.
constexpr int64_t kPassTokens = 512;

// How a GEMV's rows are shared out. Each slice interrupts the streams, so they are few and large.
struct RowShares {
  static constexpr int64_t kSliceBytes = 131072;
  static constexpr int64_t kMaxSlices = 16;

  RowShares(const Context& context, const Projection& job, int64_t row_count)
      : rows(row_count),
        threads(std::min(threads_for(context, rows * job.matrices.columns() * job.tokens),
                         ceil_div<int64_t>(rows, kTileRows))),
        slices(threads == 1 ? 1
                            : std::clamp<int64_t>(rows * job.matrices.parts[0].row_bytes() / threads / kSliceBytes, 1,
                                                  kMaxSlices)) {}

  int64_t begin(int64_t share) const { return cut_at(share, threads, rows, kTileRows); }

  int64_t rows;
  int64_t threads;
  int64_t slices;
};

// Calls start(thread) on each thread, and body(product, slice, thread) for each slice of the job's row-major weights.
template <class Start, class Body>
void for_slices(const Context& context, const Projection& job, const RowShares& shares, Start start, Body body) {
  run_shares(context, shares.threads, shares.slices, start, [&](int64_t share, int64_t slice, int64_t thread) {
    for_parts(job, shares.begin(share), shares.begin(share + 1), [&](const Product& part, int64_t begin, int64_t end) {
      body(part, RowSlice{begin, end, slice, shares.slices}, thread);
    });
  });
}

void run_gemv(const Context& context, const Projection& job) {
  const auto gemv = kernels_for(context).gemv;
  const auto no_start = [](int64_t /*thread*/) {};
  if (!has_column_major(job.matrices)) {
    return for_slices(context, job, {context, job, job.matrices.outputs()}, no_start,
                      [&](const Product& part, const RowSlice& slice, int64_t /*thread*/) { gemv(part, slice); });
  }
  for (int index = 0; index < job.matrices.count; ++index) {
    const Product part = job.part(index);
    if (part.linear.column_major) {
      multiply_split_k(context, part);
    } else {
      const RowShares shares(context, job, part.linear.rows);
      run_shares(context, shares.threads, shares.slices, no_start,
                 [&](int64_t share, int64_t slice, int64_t /*thread*/) {
                   gemv(part, {shares.begin(share), shares.begin(share + 1), slice, shares.slices});
                 });
    }
  }
}

// Each thread quantizes the inputs for itself, which is quicker than waiting for one to pass them round.
void run_integer_gemv(const Context& context, const IntegerKernels& kernels, const Projection& job, Scratch& scratch) {
  const RowShares shares(context, job, job.matrices.outputs());
  const PerThread inputs(scratch.per_thread, shares.threads, job.tokens * gemv_input_words(job.matrices.columns()));
  for_slices(
      context, job, shares,
      [&](int64_t thread) {
        kernels.quantize(job.matrices.parts[0], job.x.as<float>(), job.tokens, inputs.of(thread));
      },
      [&](const Product& part, const RowSlice& slice, int64_t thread) {
        kernels.gemv(part, inputs.of(thread), slice);
      });
}

PackedInputs pack_inputs(const Context& context, const GemmKernels& gemm, const Projection& job, Buffer& memory) {
  const Linear& linear = job.matrices.parts[0];
  PackedInputs inputs = packed_inputs_of(gemm, linear, job.tokens);
  inputs.words = memory.reserve(words_of(inputs));
  const int64_t chunks = inputs.chunks();
  for_each(context, inputs.groups * chunks, 4 * inputs.group_words,
           [&](int64_t index) { gemm.pack_inputs(linear, job.x.as<float>(), inputs, index / chunks, index % chunks); });
  return inputs;
}

void run_gemm(const Context& context, const GemmKernels& gemm, const Projection& job, Scratch& scratch) {
  const PackedInputs inputs = pack_inputs(context, gemm, job, scratch.shared);
  const int64_t rows = job.matrices.outputs();
  // Column-major weights are cut at whole cache lines.
  const int64_t unit =
      has_column_major(job.matrices) ? kPackedRows / 2 / gemm.strip_rows * gemm.strip_rows : gemm.strip_rows;
  const int64_t units = ceil_div(rows, unit);
  const int64_t token_blocks = ceil_div(inputs.groups, gemm.max_groups);
  // Blocks are as large as the cache allows, and as many as give every thread the same number. That is at least
  // four if the blocks stay large, so that fast cores can take more than slow ones.
  const int64_t threads = threads_for(context, rows * inputs.columns * inputs.groups);
  const int64_t spare_rounds = threads == 1 ? 1 : std::min<int64_t>(rows * token_blocks / threads / kPackedRows, 4);
  const int64_t rounds = std::max(ceil_div(ceil_div(units, kGemmRows / unit) * token_blocks, threads), spare_rounds);
  const int64_t row_blocks = std::min(ceil_div(rounds * threads, token_blocks), units);
  const PerThread memory(scratch.per_thread, threads, task_floats(gemm, inputs, ceil_div(units, row_blocks) * unit));

  run_tasks(context, row_blocks * token_blocks, threads, [&](int64_t index, int64_t thread) {
    const int64_t group = cut_at(index % token_blocks, token_blocks, inputs.groups, 2);
    const int64_t groups = cut_at(index % token_blocks + 1, token_blocks, inputs.groups, 2) - group;
    for_parts(job, cut_at(index / token_blocks, row_blocks, rows, unit),
              cut_at(index / token_blocks + 1, row_blocks, rows, unit),
              [&](const Product& part, int64_t begin, int64_t end) {
                gemm.multiply(part, inputs, {begin, end - begin, group, groups, memory.of(thread)});
              });
  });
}

void run_pass(const Context& context, Projection job, Type model_type, Scratch& scratch) {
  if (job.norm.weight) {
    float* normed = scratch.normed.reserve(job.tokens * job.matrices.columns());
    run(context, Normalization{job.norm, job.x.as<float>(), {}, job.tokens, {normed}});
    job.x = {normed};
  }
  const MatrixKernel kernel = kernel_for(context, job, model_type);
  if (kernel.gemm != nullptr) return run_gemm(context, *kernel.gemm, job, scratch);
  if (kernel.integer_gemv != nullptr) return run_integer_gemv(context, *kernel.integer_gemv, job, scratch);
  run_gemv(context, job);
}

}  // namespace

MatrixKernel kernel_for(const Context& context, const Projection& job, Type model_type) {
  const Coding coding = job.matrices.parts[0].coding;
  const bool has_integer_weights = coding == Coding::kInt8 || coding == Coding::kInt4;
  if (const IntegerKernels* integers = has_integer_weights ? kernels_for(context).integers() : nullptr)
    return job.tokens >= integers->gemm.min_tokens ? MatrixKernel{&integers->gemm} : MatrixKernel{nullptr, integers};
  // The CPU has 16-bit units for bfloat16 alone, which would cost a float16 model three bits.
  const GemmKernels& gemm = kernels_for(context).gemm(job.may_round_inputs && model_type == Type::kBfloat16);
  const int64_t min_tokens = has_column_major(job.matrices) ? kMaxPartialTokens + 1 : gemm.min_tokens;
  return {job.tokens >= min_tokens ? &gemm : nullptr};
}

PackedInputs packed_inputs_of(const GemmKernels& gemm, const Linear& linear, int64_t tokens) {
  const int64_t chunks = ceil_div(linear.columns, kChunkWords * gemm.word_columns);
  const int64_t chunk_columns = ceil_div(linear.columns, chunks * gemm.chunk_unit) * gemm.chunk_unit;
  return {nullptr,        tokens,
          linear.columns, ceil_div(tokens, gemm.group_tokens),
          chunk_columns,  gemm.group_words(linear, chunk_columns)};
}

void project(const Context& context, const Projection& job, Type model_type, Scratch& scratch) {
  const int64_t passes = ceil_div(job.tokens, kPassTokens);
  constexpr int64_t kWholeGroups = 32;
  for (int64_t index = 0; index < passes; ++index) {
    const int64_t first = cut_at(index, passes, job.tokens, kWholeGroups);
    Projection pass = job;
    pass.tokens = cut_at(index + 1, passes, job.tokens, kWholeGroups) - first;
    pass.x = job.x + first * job.matrices.columns();
    pass.out = job.out + first * job.matrices.outputs();
    if (job.residual != nullptr) pass.residual += first * job.matrices.outputs();
    run_pass(context, pass, model_type, scratch);
  }
}

void run(const Context& context, const Projection& job, float* /*workspace*/) {
  Scratch scratch;
  project(context, job, job.out.type, scratch);
}

}  // namespace opsmith::inference
