// A model as data. Everything here points into tensors that the caller keeps alive.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/floats.hpp"

namespace opsmith::inference {

// LayerNorm. A default one, without weights, stands for no norm.
struct Norm {
  Floats weight;
  Floats bias;
  int64_t width = 0;
  float epsilon = 0;

  // What a centred row is multiplied by, given the sum of its squares.
  OPSMITH_INLINE float scale(float squares) const {
    return 1.0F / sqrtf(squares / static_cast<float>(width) + epsilon);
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
  switch (activation) {
    // (1 + tanh(u)) / 2 is the logistic function of 2u, which is cheaper and does not cancel.
    case Activation::kGeluTanh: return x / (1.0F + expf(-1.5957691216F * x * (1.0F + 0.044715F * x * x)));
    case Activation::kGelu: return 0.5F * x * (1.0F + erff(0.7071067812F * x));
    case Activation::kQuickGelu: return x / (1.0F + expf(-1.702F * x));
    case Activation::kRelu: return x < 0.0F ? 0.0F : x;
    case Activation::kSilu: return x / (1.0F + expf(-x));
    case Activation::kIdentity: break;
  }
  return x;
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
