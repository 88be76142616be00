// One slice's attention, in float32 whatever the tensors' type.
#pragma once

#include "backend.hpp"
#include "common/isa_dispatch.hpp"

namespace opsmith {
namespace evoformer {

// Queries are taken so many at a time, each with all its keys.
inline constexpr int kQueryBlock = 32;

// One thread's working memory. Its size is linear in L.
struct Scratch {
  Scratch(const Shape& shape, bool is_backward, Workspace& workspace)
      : keys(ceil_div(shape.length, 32) * 32), pitch(keys + 16), depth(ceil_div(shape.head_size, 16) * 16) {
    const auto take = [&](int64_t rows, int64_t columns, bool needed = true) {
      return workspace.take<float>(needed ? rows * columns : 0);
    };
    k_transposed = take(shape.head_size, pitch);
    v_transposed = take(shape.head_size, pitch, is_backward);
    by_key = take(keys, depth);
    dk = take(keys, depth, is_backward);
    dv = take(keys, depth, is_backward);
    q = take(kQueryBlock, depth);
    d_out = take(kQueryBlock, depth, is_backward);
    result = take(kQueryBlock, depth);
    p = take(kQueryBlock, pitch);
    ds = take(kQueryBlock, pitch, is_backward);
    mask = take(1, keys);
    pair = take(1, keys);
  }

  int keys;       // L, padded to two of the widest vectors
  int64_t pitch;  // of a row of keys; the extra keeps rows out of each other's cache sets
  int64_t depth;  // D, padded to the widest vector

  float* k_transposed;  // [D, pitch]
  float* v_transposed;
  float* by_key;  // [keys, depth]: v in the forward pass, k in the backward pass
  float* dk;
  float* dv;
  float* q;  // [kQueryBlock, depth]
  float* d_out;
  float* result;  // out or dq
  float* p;       // [kQueryBlock, pitch]
  float* ds;
  float* mask;  // [keys]
  float* pair;  // one query's
};

// Where a slice's dS goes. Each may be absent.
struct BiasSums {
  float* mask;    // [L], written
  Floats pair;    // [L, L]
  bool add_pair;  // to what is there, which is float32; otherwise it is written
};

}  // namespace evoformer

OPSMITH_DECLARE_FOR_EACH_ISA(void forward_slice(const evoformer::Attention& job, const evoformer::Slice& slice,
                                                const evoformer::Scratch& scratch);
                             void backward_slice(const evoformer::Attention& job, const evoformer::Gradients& gradients,
                                                 const evoformer::Slice& slice, const evoformer::Scratch& scratch,
                                                 const evoformer::BiasSums& sums);)

}  // namespace opsmith
