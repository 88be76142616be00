// What a projection and a grouped one share: the choice of a matrix kernel, and how its work is cut up.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/parallel.hpp"

namespace opsmith::inference {

// Calls body(product, begin, end) for each matrix's rows among the job's outputs [begin, end). A gate's rows and those
// that it multiplies thus stay on one thread.
template <class Body>
void for_parts(const Projection& job, int64_t begin, int64_t end, Body body) {
  int64_t first = 0;
  for (int index = 0; index < job.matrices.count; ++index) {
    const int64_t rows = job.matrices.parts[index].rows;
    if (begin < first + rows && end > first)
      body(job.part(index), std::max<int64_t>(begin - first, 0), std::min(end - first, rows));
    if (!job.matrices.gated) first += rows;
  }
}

// Where part `index` of `count` items starts, if they are cut evenly at multiples of `unit`.
inline int64_t cut_at(int64_t index, int64_t parts, int64_t count, int64_t unit) {
  return std::min(ceil_div(count, unit) * index / parts * unit, count);
}

inline bool has_column_major(const Matrices& matrices) {
  return std::ranges::any_of(std::span(matrices.parts, static_cast<size_t>(matrices.count)), &Linear::column_major);
}

// A GEMM, or an integer GEMV, or with neither the GEMV for floats.
struct MatrixKernel {
  const GemmKernels* gemm = nullptr;
  const IntegerKernels* integer_gemv = nullptr;
};

MatrixKernel kernel_for(const Context& context, const Projection& job, Type model_type);

// All but their memory.
PackedInputs packed_inputs_of(const GemmKernels& gemm, const Linear& linear, int64_t tokens);

inline int64_t words_of(const PackedInputs& inputs) { return inputs.chunks() * inputs.groups * inputs.group_words; }

// The size of GemmTask::scratch, for tasks of at most `rows` rows, which are whole strips.
inline int64_t task_floats(const GemmKernels& gemm, const PackedInputs& inputs, int64_t rows) {
  return kPackedRows * kChunkWords +
         (rows + gemm.group_tokens) * std::min(inputs.groups, gemm.max_groups) * gemm.group_tokens;
}

}  // namespace opsmith::inference
