// The CPU's inner loops, compiled once for each instruction set. Each runs on one thread.
#pragma once

#include "common/isa_dispatch.hpp"
#include "jobs.hpp"

namespace opsmith {
namespace inference {

struct CpuKernels {
  // Rows [begin, end) of a product whose x is already normalised.
  void (*multiply)(const Product& job, int64_t begin, int64_t end);
  // Norms and turns the new queries and keys of one key head of one sequence, and stores its keys and values.
  void (*append)(const Attention& job, const History& history, int64_t sequence, int64_t key_head);
  // All the queries of one head of one sequence.
  void (*attend)(const Attention& job, const History& history, int64_t sequence, int64_t head);
  // Row `token`.
  void (*normalize)(const Normalization& job, int64_t token);
  void (*convert)(Floats from, Floats to, int64_t count);
  // Whether elements [begin, end) lost nothing. Memory that already holds the result is not written.
  bool (*narrow)(const Narrowing& job, int64_t begin, int64_t end);
};

}  // namespace inference

OPSMITH_DECLARE_FOR_EACH_ISA(const inference::CpuKernels& inference_kernels();)

}  // namespace opsmith
