// A model as data. Everything here points into tensors that the caller keeps alive.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/floats.hpp"
#include "common/quick_math.hpp"

namespace opsmith::inference {

// LayerNorm. A default one, without weights, stands for no norm.
struct Norm {
  Floats weight;
  Floats bias;
  int64_t width = 0;
  float epsilon = 0;

  // What a centred row is multiplied by, given the sum of its squares.
  OPSMITH_INLINE float scale(float squares) const { return quick::inverse_root(mean_of(squares) + epsilon); }
  OPSMITH_INLINE float mean_of(float sum) const {
    return quick::divide(sum, static_cast<float>(static_cast<int32_t>(width)));
  }
};

// x -> weight x + bias, with the weight stored row by row. The bias is optional.
struct Linear {
  Floats weight;
  Floats bias;
  int64_t rows = 0;
  int64_t columns = 0;
};

enum class Activation : int32_t { kIdentity, kGeluTanh, kGelu, kQuickGelu, kRelu, kSilu };

OPSMITH_INLINE float activate(Activation activation, float x) {
  if (activation == Activation::kIdentity) return x;
  if (activation == Activation::kRelu) return x < 0.0F ? 0.0F : x;
  if (activation == Activation::kGelu) return 0.5F * x * (1.0F + erff(0.7071067812F * x));
  // The others are x times a logistic function, since (1 + tanh(u)) / 2 is that of 2u.
  const float slope = activation == Activation::kGeluTanh    ? 1.5957691216F * (1.0F + 0.044715F * x * x)
                      : activation == Activation::kQuickGelu ? 1.702F
                                                             : 1.0F;
  return quick::divide(x, 1.0F + quick::exp(-slope * x));
}

// A block is an attention layer and an MLP layer. Each reads the residual stream through its norm and adds to it.
struct AttentionLayer {
  Norm norm;
  Linear qkv;  // all queries, then all keys, then all values
  Linear output;
  int64_t heads = 0;
  int64_t head_size = 0;
  float scale = 1;
};

struct MlpLayer {
  Norm norm;
  Linear up;
  Linear down;
  Activation activation = Activation::kIdentity;
};

struct Block {
  AttentionLayer attention;
  MlpLayer mlp;
};

}  // namespace opsmith::inference
