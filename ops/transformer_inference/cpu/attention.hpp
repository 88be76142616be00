// Attention on one thread. For kernels.cpp only.
#pragma once

#include "common/simd_math.hpp"
#include "cpu/kernels.hpp"
#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::Attention;
using inference::Batch;

inline void alter_head(float* head, const inference::Norm& norm, const float* rope, int64_t size) {
  if (norm.weight) normalize({norm, head, {}, 1, {head}}, 0);
  const int64_t half = size / 2;
  for (int64_t pair = 0; rope != nullptr && pair < half; ++pair) {
    const float first = head[pair];
    const float second = head[half + pair];
    head[pair] = first * rope[pair] - second * rope[half + pair];
    head[half + pair] = second * rope[pair] + first * rope[half + pair];
  }
}

inline void append(const Attention& job, const Batch& batch, int32_t token) {
  const int64_t size = job.heads.size;
  const int32_t sequence = batch.sequence_of(token);
  const int32_t position = batch.past(sequence) + token - batch.first_token(sequence);
  const float* rope = job.rope == nullptr ? nullptr : job.rope + token * size;
  for (int64_t head = 0; head < job.heads.queries; ++head)
    alter_head(job.query_of(token, head), job.scoring.query_norm, rope, size);
  for (int64_t key_head = 0; key_head < job.heads.keys; ++key_head) {
    float* key = job.key_of(token, key_head);
    alter_head(key, job.scoring.key_norm, rope, size);
    const Floats slot = batch.cache.data + batch.key_offset(job.layer, sequence, key_head, position);
    convert({key}, slot, size);
    convert({key + job.heads.key_width()}, slot + batch.cache.value_offset, size);
  }
}

// Keys are taken a chunk at a time, by up to this many heads of their group, so that memory gives each only once.
inline constexpr int64_t kChunk = 64;
inline constexpr int64_t kHeadsAtOnce = 8;

// Neighbouring query heads, and what they have made of a chunk.
template <class Element>
struct Chunk {
  int64_t size;    // of a head
  int64_t stride;  // from one key to the next
  int64_t count;
  bool is_last;  // of its page or its span
  const Element* keys;
  const Element* values;
  const float* queries;
  float* out;
  float kept[kHeadsAtOnce];  // what the earlier chunks' share of `out` is multiplied by
  alignas(64) float weights[kHeadsAtOnce][kChunk];
};

// Fetches part of a row of the next chunk. Scoring and blending each ask for half of them, in an order that makes four
// streams, since memory serves one alone at two thirds of the speed.
template <class Element>
OPSMITH_INLINE void fetch_next(const Chunk<Element>& chunk, int64_t half, int64_t turn, int64_t column, int64_t count) {
  const int64_t row = kChunk + (turn & 2) * (kChunk / 4) + half * (kChunk / 4) + (turn >> 2);
  if (!chunk.is_last) prefetch_all(((turn & 1) == 0 ? chunk.keys : chunk.values) + row * chunk.stride + column, count);
}

// Dot products with four keys. Beyond the chunk's end, its last key stands in.
template <int Heads, class Element>
OPSMITH_INLINE void score(Chunk<Element>& chunk, int64_t head, int64_t key) {
  const int64_t size = chunk.size;
  const float* queries = chunk.queries + head * size;
  const Element* keys[4];
  Vector sums[Heads][4];
  for (int k = 0; k < 4; ++k) {
    keys[k] = chunk.keys + smaller(key + k, chunk.count - 1) * chunk.stride;
    for (int h = 0; h < Heads; ++h) sums[h][k] = splat(0);
  }
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) {
    for (int k = 0; k < 4; ++k) {
      const Vector part = load(keys[k] + index);
      for (int h = 0; h < Heads; ++h) sums[h][k] = multiply_add(part, load(queries + h * size + index), sums[h][k]);
    }
  }
  for (int h = 0; h < Heads; ++h)
    store_sums(chunk.weights[head + h] + key, sums[h][0], sums[h][1], sums[h][2], sums[h][3]);
  for (; index < size; ++index) {
    for (int k = 0; k < 4; ++k) {
      for (int h = 0; h < Heads; ++h)
        chunk.weights[head + h][key + k] += queries[h * size + index] * widen(keys[k][index]);
    }
  }
}

// Turns a chunk's scores into weights, and returns what those of earlier chunks must be multiplied by.
inline float weigh(float* scores, int64_t count, inference::Softmax& softmax) {
  for (; count % kLanes != 0; ++count) scores[count] = -INFINITY;
  const float previous = softmax.largest;
  Vector largest = splat(previous);
  for (int64_t key = 0; key < count; key += kLanes) largest = maximum(load(scores + key), largest);
  float lanes[kLanes];
  store(lanes, largest);
  for (const float lane : lanes) softmax.largest = lane > softmax.largest ? lane : softmax.largest;

  const Vector shift = splat(-softmax.largest);
  Vector total = splat(0);
  for (int64_t key = 0; key < count; key += kLanes) {
    const Vector weights = exponential(add(load(scores + key), shift));
    store(scores + key, weights);
    total = add(total, weights);
  }
  const float kept = previous == softmax.largest ? 1.0F : expf(previous - softmax.largest);
  softmax.total = softmax.total * kept + sum(total);
  return kept;
}

// Adds the weighted values to `Vectors` vectors of each head's output.
template <int Heads, int Vectors, class Element>
OPSMITH_INLINE void blend_columns(const Chunk<Element>& chunk, int64_t head, int64_t column) {
  const int64_t size = chunk.size;
  float* out = chunk.out + head * size + column;
  Vector sums[Heads][Vectors];
  for (int h = 0; h < Heads; ++h) {
    for (int v = 0; v < Vectors; ++v)
      sums[h][v] = times(load(out + h * size + v * kLanes), splat(chunk.kept[head + h]));
  }
  for (int64_t key = 0; key < chunk.count; ++key) {
    fetch_next(chunk, 1, key, column, int64_t{Vectors} * kLanes);
    for (int v = 0; v < Vectors; ++v) {
      const Vector part = load(chunk.values + key * chunk.stride + column + v * kLanes);
      for (int h = 0; h < Heads; ++h) sums[h][v] = multiply_add(splat(chunk.weights[head + h][key]), part, sums[h][v]);
    }
  }
  for (int h = 0; h < Heads; ++h) {
    for (int v = 0; v < Vectors; ++v) store(out + h * size + v * kLanes, sums[h][v]);
  }
}

template <int Heads, class Element>
void blend(const Chunk<Element>& chunk, int64_t head) {
  constexpr int64_t kWide = 4;
  int64_t column = 0;
  for (; column + kWide * kLanes <= chunk.size; column += kWide * kLanes)
    blend_columns<Heads, kWide>(chunk, head, column);
  for (; column + kLanes <= chunk.size; column += kLanes) blend_columns<Heads, 1>(chunk, head, column);
  for (; column < chunk.size; ++column) {
    for (int64_t h = head; h < head + Heads; ++h) {
      float& out = chunk.out[h * chunk.size + column];
      out *= chunk.kept[h];
      for (int64_t key = 0; key < chunk.count; ++key)
        out += chunk.weights[h][key] * widen(chunk.values[key * chunk.stride + column]);
    }
  }
}

// `heads` of the span's group, from number `member` on.
template <class Element>
void attend_heads(const Attention& job, const Batch& batch, const inference::Span& span, int64_t member,
                  int64_t heads) {
  const int64_t size = job.heads.size;
  const int64_t first_head = span.key_head * job.heads.group() + member;
  Chunk<Element> chunk{};
  chunk.size = size;
  chunk.stride = batch.cache.slot_stride;
  chunk.queries = job.query_of(span.token, first_head);
  chunk.out = span.out + member * size;
  inference::Softmax softmaxes[kHeadsAtOnce];
  memset(chunk.out, 0, static_cast<size_t>(heads * size) * sizeof(float));

  for (int32_t first = span.begin; first < span.end; first += static_cast<int32_t>(chunk.count)) {
    const int64_t adjacent = smaller(batch.cache.rest_of_page(first), span.end - first);
    chunk.count = smaller(kChunk, adjacent);
    chunk.is_last = adjacent <= kChunk;
    chunk.keys = batch.cache.data.as<Element>() + batch.key_offset(job.layer, span.sequence, span.key_head, first);
    chunk.values = chunk.keys + batch.cache.value_offset;
    for (int64_t key = 0; (first == span.begin || batch.cache.slot_of(first) == 0) && key < chunk.count; ++key) {
      prefetch_all(chunk.keys + key * chunk.stride, size);
      prefetch_all(chunk.values + key * chunk.stride, size);
    }
    for (int64_t key = 0; key < chunk.count; key += 4) {
      for (int64_t turn = key; turn < key + 4; ++turn) fetch_next(chunk, 0, turn, 0, size);
      for (int64_t head = 0; head + 2 <= heads; head += 2) score<2>(chunk, head, key);
      if (heads % 2 != 0) score<1>(chunk, heads - 1, key);
    }
    for (int64_t head = 0; head < heads; ++head) {
      float* scores = chunk.weights[head];
      const int64_t mask_row =
          batch.mask.row(span.sequence, first_head + head, span.token - batch.first_token(span.sequence));
      for (int64_t key = 0; key < chunk.count; key += kLanes)
        store(scores + key, times(load(scores + key), splat(job.scoring.scale)));
      for (int64_t key = 0; batch.mask.data != nullptr && key < chunk.count; ++key)
        scores[key] += batch.mask.bias(mask_row, first + key);
      chunk.kept[head] = weigh(scores, chunk.count, softmaxes[head]);
    }
    for (int64_t head = 0; head + 2 <= heads; head += 2) blend<2>(chunk, head);
    if (heads % 2 != 0) blend<1>(chunk, heads - 1);
  }

  for (int64_t head = 0; head < heads; ++head) {
    const float share = inference::weighted_mean(1, softmaxes[head].total);
    for (int64_t index = 0; index < size; ++index) chunk.out[head * size + index] *= share;
    if (span.softmaxes != nullptr) span.softmaxes[member + head] = softmaxes[head];
  }
}

inline void attend(const Attention& job, const Batch& batch, const inference::Span& span) {
  const int64_t group = job.heads.group();
  with_element(batch.cache.data.type, [&](auto element) {
    for (int64_t member = 0; member < group; member += kHeadsAtOnce)
      attend_heads<decltype(element)>(job, batch, span, member, smaller(kHeadsAtOnce, group - member));
  });
}

}  // namespace opsmith::OPSMITH_ISA
