// The CPU's inner loops, compiled once for each instruction set. Each runs on one thread.
#pragma once

#include "common/isa_dispatch.hpp"
#include "jobs.hpp"

namespace opsmith {
namespace inference {

// Weights are read in runs of this many, which fill whole bytes in every coding.
inline constexpr int kRun = 32;

// A GEMV takes this many rows at a time.
inline constexpr int kTileRows = 4;

// A GEMV reads the rows [begin, end) as kTileRows streams, one through each quarter. This is part `index` of `count`
// of every stream, so a thread that takes the slices in order finds each one's start prefetched.
struct RowSlice {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t index = 0;
  int64_t count = 1;
};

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

// A GEMM takes its columns in chunks of at most this many 32-bit words, and packs at most this many rows of weights at
// a time. A task has at most kGemmRows rows.
inline constexpr int64_t kChunkWords = 256;
inline constexpr int64_t kPackedRows = 96;
inline constexpr int64_t kGemmRows = 384;

// A GEMM's inputs, as groups of tokens with one in each lane of a vector.
struct PackedInputs {
  float* words = nullptr;  // [chunks, groups, group_words]
  int64_t tokens = 0;
  int64_t columns = 0;
  int64_t groups = 0;
  int64_t chunk_columns = 0;
  int64_t group_words = 0;

  OPSMITH_INLINE int64_t chunks() const { return ceil_div(columns, chunk_columns); }
  OPSMITH_INLINE int64_t columns_in(int64_t chunk) const {
    const int64_t left = columns - chunk * chunk_columns;
    return left < chunk_columns ? left : chunk_columns;
  }
  OPSMITH_INLINE float* at(int64_t group, int64_t chunk) const {
    return words + (chunk * groups + group) * group_words;
  }
};

// A block of a GEMM's outputs.
struct GemmTask {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t group = 0;
  int64_t groups = 0;
  float* scratch = nullptr;  // for the packed weights, then the sums of whole strips and whole vectors of rows
};

// The GEMM on one arithmetic unit.
struct GemmKernels {
  int64_t min_tokens;  // with fewer, GEMV is faster
  int64_t group_tokens;
  int64_t max_groups;  // of a task
  int64_t strip_rows;
  int64_t word_columns;
  int64_t chunk_unit;  // divides a chunk's columns
  int64_t (*group_words)(const Linear& linear, int64_t chunk_columns);
  void (*pack_inputs)(const Linear& linear, const float* x, const PackedInputs& inputs, int64_t group, int64_t chunk);
  void (*multiply)(const Product& job, const PackedInputs& inputs, const GemmTask& task);
};

// Integer kernels quantize their inputs in blocks, none of which crosses a group of the weights.
inline constexpr int64_t kMaxBlockColumns = 64;

OPSMITH_INLINE int64_t block_columns_of(const Linear& linear) {
  return linear.group_columns() < kMaxBlockColumns ? linear.group_columns() : kMaxBlockColumns;
}

// Room for one token's quantized inputs, even if every block is refined. It is whole cache lines.
OPSMITH_INLINE int64_t gemv_input_words(int64_t columns) {
  return (ceil_div<int64_t>(columns, kGroupColumns) + 1) * (kGroupColumns + 16);
}

// Products of int4 or int8 weights by inputs that are quantized to int8.
struct IntegerKernels {
  void (*quantize)(const Linear& linear, const float* x, int64_t tokens, float* inputs);  // for the GEMV
  void (*gemv)(const Product& job, const float* inputs, const RowSlice& slice);
  GemmKernels gemm;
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

// Flash attention's tiles have at most this many keys and queries.
inline constexpr int64_t kFlashKeys = 48;
inline constexpr int64_t kFlashQueries = 256;
// Whole groups on every instruction set.
inline constexpr int64_t kMinFlashQueries = 16;

// Some of a prompt's queries that share a key head. They are counted by token, and within it by head.
struct QueryTile {
  int32_t sequence = 0;
  int64_t key_head = 0;
  int64_t first = 0;
  int64_t count = 0;
};

struct CpuKernels {
  // Some rows of a product whose x is already normalised. A row's result does not depend on the slice.
  void (*gemv)(const Product& job, const RowSlice& slice);
  // The same for column-major weights, in two passes over whole pieces: one split's sums, then their total and the
  // epilogue. With one split, the first pass does it all.
  void (*multiply_split)(const PartialProduct& job, int64_t split, int64_t begin, int64_t end);
  void (*reduce_splits)(const PartialProduct& job, int64_t begin, int64_t end);
  // The fastest GEMM of this processor. `takes_bfloat16` allows it to round both operands to that.
  const GemmKernels& (*gemm)(bool takes_bfloat16);
  // Null if the processor has no integer dot products that beat floats.
  const IntegerKernels* (*integers)();
  // Norms a new token's queries and keys and applies RoPE to them, and stores its keys and values.
  void (*append)(const Attention& job, const Batch& batch, int32_t token);
  void (*decode_attention)(const Attention& job, const Batch& batch, const Span& span);
  // `scratch` has two heads, padded to whole cache lines, for each of kFlashKeys keys and each query of whole groups.
  void (*flash_attention)(const Attention& job, const Batch& batch, const QueryTile& tile, float* scratch);
  // Row `token`.
  void (*normalize)(const Normalization& job, int64_t token);
  void (*convert)(Floats from, Floats to, int64_t count);
};

}  // namespace inference

OPSMITH_DECLARE_FOR_EACH_ISA(const inference::CpuKernels& inference_kernels();)

}  // namespace opsmith
