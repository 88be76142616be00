// A model as data. Everything here points into tensors that the caller keeps alive.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/floats.hpp"
#include "common/quick_math.hpp"
#include "matrix.hpp"

namespace opsmith::inference {

// LayerNorm, or without a bias RMSNorm. A default one, without weights, stands for no norm.
struct Norm {
  Floats weight;
  Floats bias;
  int64_t width = 0;
  float epsilon = 0;
  float offset = 0;  // of an RMSNorm: it multiplies by offset + weight

  OPSMITH_INLINE bool centres() const { return static_cast<bool>(bias); }
  OPSMITH_INLINE float gain(int64_t column) const { return offset + weight.get(column); }
  // What a row is multiplied by, given the sum of its squares after any centring.
  OPSMITH_INLINE float scale(float squares) const { return quick::inverse_root(mean_of(squares) + epsilon); }
  OPSMITH_INLINE float mean_of(float sum) const {
    return quick::divide(sum, static_cast<float>(static_cast<int32_t>(width)));
  }
};

enum class Activation : int32_t { kIdentity, kGeluTanh, kGelu, kQuickGelu, kRelu, kSilu };

// Three activations are x * sigmoid(linear * x + cubic * x^3), since (1 + tanh(u)) / 2 is sigmoid(2u).
struct Logistic {
  float linear = 0;  // zero for the other activations
  float cubic = 0;
};

OPSMITH_INLINE Logistic logistic_of(Activation activation) {
  if (activation == Activation::kGeluTanh) return {1.5957691216F, 1.5957691216F * 0.044715F};
  if (activation == Activation::kQuickGelu) return {1.702F};
  return {activation == Activation::kSilu ? 1.0F : 0.0F};
}

OPSMITH_INLINE float activate(Activation activation, float x) {
  if (activation == Activation::kIdentity) return x;
  if (activation == Activation::kRelu) return x < 0.0F ? 0.0F : x;
  if (activation == Activation::kGelu) return 0.5F * x * (1.0F + erff(0.7071067812F * x));
  const Logistic gate = logistic_of(activation);
  return quick::divide(x, 1.0F + quick::exp(-(gate.linear + gate.cubic * x * x) * x));
}

// A block is an attention layer and an MLP layer. Each reads the residual stream through its norm and adds to it,
// through its output norm if it has one.
struct Heads {
  int64_t queries = 0;
  int64_t keys = 0;  // and values; each serves a group of neighbouring query heads
  int64_t size = 0;
  int64_t unrotated = 0;  // partial RoPE: so many elements, the last ones, stay as they are

  OPSMITH_INLINE int64_t group() const { return queries / keys; }
  OPSMITH_INLINE int64_t width() const { return queries * size; }
  OPSMITH_INLINE int64_t key_width() const { return keys * size; }
  OPSMITH_INLINE int64_t qkv_width() const { return width() + 2 * key_width(); }
  // RoPE pairs element i with i + rope_pairs().
  OPSMITH_INLINE int64_t rope_pairs() const { return (size - unrotated) / 2; }

  bool operator==(const Heads&) const = default;
};

// How a layer turns queries and keys into scores.
struct Scoring {
  Norm query_norm;  // of each head; an RMSNorm or none, as is the keys'
  Norm key_norm;
  float scale = 1;
  int32_t window = 0;  // how many positions a query sees, its own included; 0 for all
};

struct AttentionLayer {
  Norm norm;
  Matrices qkv;  // all queries, then all keys, then all values
  Linear output;
  Heads heads;
  Scoring scoring;
  Norm output_norm{};
};

// The routed part of a mixture of experts: an MLP for each expert, of which a token takes `top_k`. See experts.hpp.
struct Experts {
  Linear router;  // [experts, width]
  ExpertMatrices up;
  ExpertMatrices down;
  int32_t top_k = 0;
  bool normalizes = false;
  Linear shared_gate;  // [1, width]; has no rows without a shared expert
};

// Beside experts, `up` and `down` are the shared expert's, and have no rows if there is none.
struct MlpLayer {
  Norm norm;
  Matrices up;
  Linear down;
  Activation activation = Activation::kIdentity;
  Norm output_norm{};
  Experts experts{};  // NOLINT(bugprone-invalid-enum-default-initialization): Floats has a default

  bool has_experts() const { return experts.top_k > 0; }
};

struct Block {
  AttentionLayer attention;
  MlpLayer mlp;
};

}  // namespace opsmith::inference
