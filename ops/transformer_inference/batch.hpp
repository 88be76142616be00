// The sequences of one step, and where their keys and values lie.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/floats.hpp"

namespace opsmith::inference {

// Which keys a query sees. Without data, or with bool or int64 flags for the keys to keep, attention is causal.
// Float32 data is added to the scores, and takes the place of causality.
struct Mask {
  const void* data = nullptr;
  Type type = Type::kBool;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  OPSMITH_INLINE bool causal() const { return type != Type::kFloat32; }

  OPSMITH_INLINE int64_t row(int64_t sequence, int64_t head, int64_t query) const {
    return sequence * sequence_stride + head * head_stride + query * query_stride;
  }

  OPSMITH_INLINE float bias(int64_t row, int64_t key) const {
    if (data == nullptr) return 0.0F;
    const int64_t index = row + key * key_stride;
    if (type == Type::kFloat32) return static_cast<const float*>(data)[index];
    const bool keep = type == Type::kInt64 ? static_cast<const int64_t*>(data)[index] != 0
                                           : static_cast<const uint8_t*>(data)[index] != 0;
    return keep ? 0.0F : -INFINITY;
  }

  bool operator==(const Mask&) const = default;
};

// [layers, 2, pages, key heads, slots, head size], keys before values. Strides count elements, and a head is
// contiguous. A slot that no step has written may hold anything, NaN included.
struct KvCache {
  // A dense cache has one page a sequence, of any size, and no position reaches past it.
  static constexpr int32_t kDensePageShift = 30;

  Floats data;
  int64_t layer_stride = 0;
  int64_t value_offset = 0;
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int64_t slot_stride = 0;
  int32_t page_shift = kDensePageShift;  // a page has 2^page_shift slots; at least 16

  OPSMITH_INLINE int32_t slot_of(int32_t position) const { return position & ((1 << page_shift) - 1); }
  // How many positions from this one on lie in its page.
  OPSMITH_INLINE int32_t rest_of_page(int32_t position) const { return (1 << page_shift) - slot_of(position); }

  bool operator==(const KvCache&) const = default;
};

// A step's tokens are a flat list, a sequence's after another's. Each sequence's are the last of its `length`
// positions:
//
//   tokens        | a | b | c c c c c | d d d |      two decodes, then pieces of two prompts
//   query_starts    0   1   2           7      10
//
// The three tables lie in device memory. A dense batch has none: every sequence has max_queries tokens and max_length
// positions, and sequence s has page s.
struct Batch {
  const int32_t* query_starts = nullptr;  // [sequences + 1]
  const int32_t* lengths = nullptr;       // [sequences]
  const int32_t* page_table = nullptr;    // [sequences, table_stride]
  int64_t table_stride = 0;
  int32_t sequences = 0;
  int32_t decodes = 0;  // so many sequences, the first ones, are known to have one token
  int32_t max_queries = 0;
  int32_t max_length = 0;
  KvCache cache;
  Mask mask;  // of a dense batch only

  OPSMITH_INLINE bool dense() const { return page_table == nullptr; }

  OPSMITH_INLINE int32_t first_token(int32_t sequence) const {
    return dense() || sequence <= decodes ? sequence * (dense() ? max_queries : 1) : query_starts[sequence];
  }
  OPSMITH_INLINE int32_t queries(int32_t sequence) const { return first_token(sequence + 1) - first_token(sequence); }
  OPSMITH_INLINE int32_t length(int32_t sequence) const { return dense() ? max_length : lengths[sequence]; }
  OPSMITH_INLINE int32_t past(int32_t sequence) const { return length(sequence) - queries(sequence); }

  OPSMITH_INLINE int32_t sequence_of(int32_t token) const {
    if (dense()) return token / max_queries;
    if (token < decodes) return token;
    int32_t low = decodes;
    for (int32_t high = sequences; high - low > 1;) {
      const int32_t middle = (low + high) / 2;
      (query_starts[middle] <= token ? low : high) = middle;
    }
    return low;
  }

  // Of a key in cache.data. Its value lies cache.value_offset on.
  OPSMITH_INLINE int64_t key_offset(int64_t layer, int32_t sequence, int64_t key_head, int32_t position) const {
    const int64_t page = dense() ? sequence : page_table[sequence * table_stride + (position >> cache.page_shift)];
    return layer * cache.layer_stride + page * cache.page_stride + key_head * cache.head_stride +
           cache.slot_of(position) * cache.slot_stride;
  }

  // The query at `position` sees the keys from the first up to, but without, the last. A float32 mask takes the place
  // of both limits.
  OPSMITH_INLINE int32_t first_visible(int32_t position, int32_t window) const {
    return mask.causal() && window > 0 && position >= window ? position + 1 - window : 0;
  }
  OPSMITH_INLINE int32_t end_of_visible(int32_t position) const { return mask.causal() ? position + 1 : max_length; }

  bool operator==(const Batch&) const = default;
};

}  // namespace opsmith::inference
