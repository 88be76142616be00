#include "fastgen/backend.hpp"

#include "cpu/parallel.hpp"

namespace opsmith::inference::fastgen {
namespace {

template <class Kind>
void run_row(const CpuKernels& /*kernels*/, const Kind job, int64_t row, int64_t columns) {
  for (int32_t column = 0; column < columns; ++column) job(row, column);
}

void run_row(const CpuKernels& kernels, const Copy& job, int64_t row, int64_t columns) {
  if (job.addend || job.also || job.x.column_stride != 1 || job.out.column_stride != 1)
    return run_row<Copy>(kernels, job, row, columns);
  kernels.convert(job.x.data + row * job.x.row_stride, job.out.data + row * job.out.row_stride, columns);
}

}  // namespace

void for_each_element(const Context& context, int64_t rows, int64_t columns, const Elementwise& job) {
  const CpuKernels& kernels = kernels_for(context);
  for_each(context, rows, columns,
           [&](int64_t row) { std::visit([&](const auto& kind) { run_row(kernels, kind, row, columns); }, job); });
}

bool takes_inputs(const Context& /*context*/, const Linear& /*linear*/, int64_t /*tokens*/, Type type) {
  return type == Type::kFloat32;
}

int64_t attention_workspace(const Heads& /*heads*/) { return 0; }

void append_only(const Context& context, const RopeTable& rope, const Attention& job, const Batch& batch,
                 float* /*workspace*/) {
  const CpuKernels& kernels = kernels_for(context);
  for_each(context, job.tokens, job.heads.qkv_width(), [&](int64_t token) {
    for (int64_t pair = 0; pair < rope.size / 2; ++pair) rope.fill(token, pair);
    kernels.append(job, batch, static_cast<int32_t>(token));
  });
}

void attend_only(const Context& context, const Rows& queries, const Attention& job, const Batch& batch, Floats out,
                 float* /*workspace*/) {
  const int64_t width = job.heads.width();
  Scratch scratch;
  for_each_element(context, job.tokens, width, Copy{queries, {{job.qkv}, job.heads.qkv_width()}});
  attend_cached(context, job, batch, scratch);
  for_each_element(context, job.tokens, width, Copy{{job.out, width}, {out, width}});
}

}  // namespace opsmith::inference::fastgen
