// What comes before attention: the norms of heads, RoPE, and the append to the KV cache. For kernels.cpp only.
#pragma once

#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

inline void rotate(float* __restrict low, float* __restrict high, const float* __restrict rope, int64_t half) {
  for (int64_t pair = 0; pair < half; ++pair) {
    const float first = low[pair];
    low[pair] = first * rope[pair] - high[pair] * rope[half + pair];
    high[pair] = high[pair] * rope[pair] + first * rope[half + pair];
  }
}

inline void alter_head(float* head, const inference::Norm& norm, const float* rope, int64_t pairs) {
  if (norm.weight) normalize({norm, head, {}, 1, {head}}, 0);
  if (rope != nullptr) rotate(head, head + pairs, rope, pairs);
}

inline void append(const inference::Attention& job, const inference::Batch& batch, int32_t token) {
  const int64_t size = job.heads.size;
  const int32_t sequence = batch.sequence_of(token);
  const int32_t position = batch.past(sequence) + token - batch.first_token(sequence);
  const float* rope = job.rope == nullptr ? nullptr : job.rope + token * size;
  for (int64_t head = 0; head < job.heads.queries; ++head)
    alter_head(job.query_of(token, head), job.scoring.query_norm, rope, job.heads.rope_pairs());
  for (int64_t key_head = 0; key_head < job.heads.keys; ++key_head) {
    float* key = job.key_of(token, key_head);
    alter_head(key, job.scoring.key_norm, rope, job.heads.rope_pairs());
    const Floats slot = batch.cache.data + batch.key_offset(job.layer, sequence, key_head, position);
    convert({key}, slot, size);
    convert({key + job.heads.key_width()}, slot + batch.cache.value_offset, size);
  }
}

}  // namespace opsmith::OPSMITH_ISA
