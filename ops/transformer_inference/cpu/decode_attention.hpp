// Attention for one new token, on one thread. For kernels.cpp only.
//
// Memory is the limit, so keys and values are read where they lie, once for the query heads that share them (GQA), and
// the next chunk of them is prefetched meanwhile. The softmax is online, a chunk at a time.
#pragma once

#include "common/simd_math.hpp"
#include "cpu/kernels.hpp"
#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

using inference::Attention;
using inference::Batch;

// Keys are taken a chunk at a time, by up to this many heads of their group, so that memory gives each only once.
inline constexpr int64_t kChunk = 64;
inline constexpr int64_t kHeadsAtOnce = 8;

// Where a chunk's keys lie. They may be in several pages.
template <class Element>
struct KeyRows {
  int64_t count;
  const Element* rows[kChunk];

  void find(const Attention& job, const Batch& batch, const inference::Span& span, int32_t first) {
    count = smaller(kChunk, span.end - first);
    for (int32_t key = 0; key < count;) {
      const Element* row =
          batch.cache.data.as<Element>() + batch.key_offset(job.layer, span.sequence, span.key_head, first + key);
      const int64_t end = smaller(int64_t{key} + batch.cache.rest_of_page(first + key), count);
      for (; key < end; ++key, row += batch.cache.slot_stride) rows[key] = row;
    }
  }
};

// Neighbouring query heads, and what they have made of a chunk.
template <class Element>
struct Chunk {
  int64_t size;  // of a head
  int64_t value_offset;
  int64_t count;
  const Element* const* keys;
  const KeyRows<Element>* next;
  const float* queries;
  float* out;
  float kept[kHeadsAtOnce];  // what the earlier chunks' share of `out` is multiplied by
  alignas(64) float weights[kHeadsAtOnce][kChunk];
};

// Fetches part of a row of the next chunk. Scoring and blending each ask for half of them, in an order that makes four
// streams, since memory serves one alone at two thirds of the speed.
template <class Element>
OPSMITH_INLINE void fetch_next(const Chunk<Element>& chunk, int64_t half, int64_t turn, int64_t column, int64_t count) {
  const int64_t row = (turn & 2) * (kChunk / 4) + half * (kChunk / 4) + (turn >> 2);
  if (row < chunk.next->count) prefetch_all(chunk.next->rows[row] + (turn & 1) * chunk.value_offset + column, count);
}

// Dot products with four keys. Beyond the chunk's end, its last key stands in.
template <int Heads, class Element>
OPSMITH_INLINE void score(Chunk<Element>& chunk, int64_t head, int64_t key) {
  const int64_t size = chunk.size;
  const float* queries = chunk.queries + head * size;
  const Element* keys[4];
  Vector sums[Heads][4];
  for (int k = 0; k < 4; ++k) {
    keys[k] = chunk.keys[smaller(key + k, chunk.count - 1)];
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
      const Vector part = load(chunk.keys[key] + chunk.value_offset + column + v * kLanes);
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
        out += chunk.weights[h][key] * widen(chunk.keys[key][chunk.value_offset + column]);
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
  chunk.value_offset = batch.cache.value_offset;
  chunk.queries = job.query_of(span.token, first_head);
  chunk.out = span.out + member * size;
  inference::Softmax softmaxes[kHeadsAtOnce];
  memset(chunk.out, 0, static_cast<size_t>(heads * size) * sizeof(float));

  KeyRows<Element> found[2];
  found[0].find(job, batch, span, span.begin);
  for (int64_t key = 0; key < found[0].count; ++key) {
    prefetch_all(found[0].rows[key], size);
    prefetch_all(found[0].rows[key] + chunk.value_offset, size);
  }
  for (int32_t first = span.begin, now = 0; first < span.end; first += kChunk, now = 1 - now) {
    found[1 - now].find(job, batch, span, first + int32_t{kChunk});
    chunk.count = found[now].count;
    chunk.keys = found[now].rows;
    chunk.next = &found[1 - now];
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

inline void decode_attention(const Attention& job, const Batch& batch, const inference::Span& span) {
  const int64_t group = job.heads.group();
  with_element(batch.cache.data.type, [&](auto element) {
    for (int64_t member = 0; member < group; member += kHeadsAtOnce)
      attend_heads<decltype(element)>(job, batch, span, member, smaller(kHeadsAtOnce, group - member));
  });
}

}  // namespace opsmith::OPSMITH_ISA
