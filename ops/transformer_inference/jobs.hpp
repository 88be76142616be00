// The pieces of work that a back end carries out. By the time one is made, its arguments have been checked.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "model.hpp"

namespace opsmith::inference {

// out = activation(linear(norm(x))) * factor + residual, for each of `tokens` rows. The factor and the residual are
// optional, are laid out as `out` is, and may be `out`.
struct Product {
  Linear linear;
  Norm norm;
  const float* x = nullptr;
  int64_t tokens = 0;
  Activation activation = Activation::kIdentity;
  const float* factor = nullptr;
  const float* residual = nullptr;
  Floats out;
  int64_t out_stride = 0;  // from one token to the next

  // The same job for at most `count` tokens from `first` on.
  Product for_tokens(int64_t first, int64_t count) const {
    Product some = *this;
    some.tokens = tokens - first < count ? tokens - first : count;
    some.x += first * linear.columns;
    some.out = out + first * out_stride;
    if (factor != nullptr) some.factor += first * out_stride;
    if (residual != nullptr) some.residual += first * out_stride;
    return some;
  }
};

// Whether the 16-bit numbers that tensor cores would take beside `linear` are as precise as a model of type `type`.
inline bool is_as_precise(const Linear& linear, Type type) {
  return type != Type::kFloat32 && (linear.coded() || linear.weight.type == type);
}

// The same as a Product, for several matrices. With more than one, there is no residual and `out` is float32.
struct Projection {
  Matrices matrices;
  Norm norm;
  const float* x = nullptr;
  int64_t tokens = 0;
  Activation activation = Activation::kIdentity;
  const float* residual = nullptr;
  Floats out;
  // Whether a back end may round the inputs to 16 bits, as a 16-bit model's stock code does.
  bool may_round_inputs = false;

  // The parts, run in order, do the whole job.
  OPSMITH_INLINE Product part(int index) const {
    Product product{matrices.parts[index], norm, x, tokens, activation, nullptr, residual, out, matrices.outputs()};
    if (matrices.gated && index == 1) {
      product.activation = Activation::kIdentity;
      product.factor = out.as<float>();
    }
    for (int earlier = 0; !matrices.gated && earlier < index; ++earlier)
      product.out = product.out + matrices.parts[earlier].rows;
    return product;
  }
};

// residual += delta (optional); out = norm(residual).
struct Normalization {
  Norm norm;
  float* residual = nullptr;
  Floats delta;
  int64_t tokens = 0;
  Floats out;
};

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
};

// Where a running maximum of scores starts. It is finite, so that masked scores give weights of 0 and not NaN.
inline constexpr float kLowestScore = -FLT_MAX;

OPSMITH_INLINE float weighted_mean(float weighted_sum, float total_weight) {
  return total_weight == 0.0F ? 0.0F : quick::divide(weighted_sum, total_weight);
}

// All that changes from one step to the next.
struct History {
  Floats cache;  // [layers, 2, sequences, key heads, capacity, head_size]
  int64_t capacity = 0;
  int64_t past = 0;
  Mask mask;
};

// Rotary positions: elements i and i + size / 2 of a head turn by the token's position times frequencies[i].
struct Rotary {
  const int64_t* positions = nullptr;  // [tokens]; null in a model that has none
  const float* frequencies = nullptr;
  float amplitude = 1;

  // A token's turns are its cosines, then its sines. The angle is rounded to float32, as transformers' is.
  OPSMITH_INLINE void fill(float* turns, int64_t size, int64_t token, int64_t pair) const {
    const float angle = static_cast<float>(positions[token]) * frequencies[pair];
    turns[token * size + pair] = amplitude * cosf(angle);
    turns[token * size + size / 2 + pair] = amplitude * sinf(angle);
  }
};

// Norms and then turns each new token's queries and keys, appends its keys and values to the cache, and attends.
// A query that sees no key gives zeros.
struct Attention {
  float* qkv = nullptr;          // [sequences, queries, qkv_width]; may be overwritten
  float* out = nullptr;          // [sequences, queries, width]
  const float* turns = nullptr;  // optional; [sequences, queries, head size]
  int64_t layer = 0;
  int64_t sequences = 0;
  int64_t queries = 0;
  Heads heads;
  Scoring scoring;

  OPSMITH_INLINE bool alters_heads() const { return turns != nullptr || scoring.query_norm.weight; }

  // Where a key head's keys (half 0) or values (half 1) start in the cache.
  OPSMITH_INLINE int64_t cache_offset(int64_t capacity, int half, int64_t sequence, int64_t key_head) const {
    return (((layer * 2 + half) * sequences + sequence) * heads.keys + key_head) * capacity * heads.size;
  }

  OPSMITH_INLINE float* query_of(int64_t sequence, int64_t query, int64_t head) const {
    return qkv + (sequence * queries + query) * heads.qkv_width() + head * heads.size;
  }

  // A new token's key. Its value follows, key_width() on.
  OPSMITH_INLINE float* key_of(int64_t sequence, int64_t query, int64_t key_head) const {
    return query_of(sequence, query, heads.queries + key_head);
  }

  // A query sees the keys from the first up to, but without, the last. A float32 mask takes the place of both limits.
  OPSMITH_INLINE int64_t first_visible(const History& history, int64_t query) const {
    const int64_t first = history.past + query + 1 - scoring.window;
    return history.mask.causal() && scoring.window > 0 && first > 0 ? first : 0;
  }
  OPSMITH_INLINE int64_t end_of_visible(const History& history, int64_t query) const {
    return history.past + (history.mask.causal() ? query + 1 : queries);
  }
};

enum SequenceStatus : int64_t { kRunning = 0, kFinished = 1, kInvalidScores = 2 };

// Divides as torch divides a tensor by a number on each device. The last bit decides whether a penalised score ties.
struct Divisor {
  float value = 1;
  float reciprocal = 1;

  static Divisor of(double number) { return {static_cast<float>(number), static_cast<float>(1 / number)}; }

  OPSMITH_INLINE float divide(float score) const {
#ifdef __CUDA_ARCH__
    return score * reciprocal;
#else
    return score / value;
#endif
  }
};

// Picks each sequence's next token: the best one, or with `noise` (standard exponential draws) the one with the
// largest probability over its noise, which is a draw from the distribution.
//
// The rules are transformers'. Top-k keeps all that tie with the kth score. Top-p sorts the scores in ascending order
// and drops them while their cumulative probability is at most 1 - top_p, so it may drop only some of a tie.
struct Sampling {
  Floats logits;  // [sequences, vocabulary], as are noise and seen
  const float* noise = nullptr;
  uint8_t* seen = nullptr;
  float* scratch = nullptr;  // [sequences, 2, vocabulary]
  const int64_t* stop_tokens = nullptr;
  int64_t stop_count = 0;
  int64_t* status = nullptr;
  int64_t* tokens = nullptr;
  int64_t sequences = 0;
  int64_t vocabulary = 0;
  int64_t pad_token = 0;
  int64_t top_k = 0;    // the vocabulary's size when there is no limit
  float tail_mass = 0;  // 1 - top_p
  Divisor temperature;
  Divisor repetition_penalty;
  bool forbid_stop = false;
  // Whether top-p's sort is stable, so that a tie's lower tokens are dropped first. A GPU's always is.
  bool stable_sort = false;

  OPSMITH_INLINE bool stops(int64_t token) const {
    for (int64_t index = 0; index < stop_count; ++index) {
      if (stop_tokens[index] == token) return true;
    }
    return false;
  }

  // NaN counts as infinity, so that scores are ordered.
  OPSMITH_INLINE float score(float logit, bool repeated) const {
    if (!(logit <= INFINITY)) return INFINITY;
    if (repeated) logit = logit < 0.0F ? logit * repetition_penalty.value : repetition_penalty.divide(logit);
    return temperature.divide(logit);
  }

  OPSMITH_INLINE static bool can_draw(float best_score) { return best_score > -INFINITY && best_score < INFINITY; }

  OPSMITH_INLINE static float draw(float below_best, float noise) {
    return expf(below_best) / (noise > FLT_MIN ? noise : FLT_MIN);
  }

  OPSMITH_INLINE void record(int64_t sequence, int64_t token) const {
    tokens[sequence] = token;
    seen[sequence * vocabulary + token] = 1;
    if (stops(token)) status[sequence] = kFinished;
  }
};

}  // namespace opsmith::inference
