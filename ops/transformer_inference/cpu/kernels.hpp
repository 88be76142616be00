// The CPU's inner loops, compiled once for each instruction set. Each runs on one thread.
#pragma once

#include "common/isa_dispatch.hpp"
#include "jobs.hpp"

namespace opsmith {
namespace inference {

// A product takes this many rows at a time.
inline constexpr int kTileRows = 4;

inline constexpr int64_t kMaxPartialTokens = 32;
// Threads share out the rows of a column-major matrix in pieces of this many: whole tiles, and whole cache lines of
// sums.
inline constexpr int64_t kPieceRows = 48;

// A product with column-major weights, for up to kMaxPartialTokens tokens, as partial sums over splits of the columns.
struct PartialProduct {
  Product product;
  int64_t splits = 0;
  int64_t split_columns = 0;
  float* sums = nullptr;    // [splits, tokens, padded_rows]
  int64_t padded_rows = 0;  // whole pieces

  OPSMITH_INLINE float* sums_of(int64_t split, int64_t token) const {
    return sums + (split * product.tokens + token) * padded_rows;
  }
};

// The weights that one head has given to some keys add up to total * e^largest.
struct Softmax {
  float largest = kLowestScore;
  float total = 0;
};

// The keys [begin, end) of one key head, as one token's group of query heads sees them.
struct Span {
  int32_t sequence = 0;
  int32_t token = 0;
  int64_t key_head = 0;
  int32_t begin = 0;
  int32_t end = 0;
  float* out = nullptr;          // [group, head size]: the values' weighted means
  Softmax* softmaxes = nullptr;  // optional; [group]
};

struct CpuKernels {
  // Rows [begin, end) of a product whose x is already normalised. A row's result does not depend on the range.
  void (*multiply)(const Product& job, int64_t begin, int64_t end);
  // The same for column-major weights, in two passes over whole pieces: one split's sums, then their total and the
  // epilogue. With one split, the first pass does it all.
  void (*multiply_split)(const PartialProduct& job, int64_t split, int64_t begin, int64_t end);
  void (*reduce_splits)(const PartialProduct& job, int64_t begin, int64_t end);
  // Norms a new token's queries and keys and applies RoPE to them, and stores its keys and values.
  void (*append)(const Attention& job, const Batch& batch, int32_t token);
  void (*attend)(const Attention& job, const Batch& batch, const Span& span);
  // Row `token`.
  void (*normalize)(const Normalization& job, int64_t token);
  void (*convert)(Floats from, Floats to, int64_t count);
};

}  // namespace inference

OPSMITH_DECLARE_FOR_EACH_ISA(const inference::CpuKernels& inference_kernels();)

}  // namespace opsmith
