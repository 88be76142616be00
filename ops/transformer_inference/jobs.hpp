// The pieces of work that a back end carries out. By the time one is made, its arguments have been checked.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "batch.hpp"
#include "model.hpp"
#include "sampling.hpp"

namespace opsmith::inference {

// The first block's input: each token's row of a table or of `given`, scaled, plus its learned position if it has one.
struct Embedding {
  // Other negative ids stand for a token that the step before picked: -1 - r for previous[r].
  static constexpr int32_t kGiven = INT32_MIN;

  const int32_t* ids = nullptr;  // [tokens]; null if all are given
  const int32_t* previous = nullptr;
  Floats given;                        // [tokens, width]
  const int64_t* positions = nullptr;  // [tokens]; a negative one adds nothing
  Linear token_table;
  Linear position_table;  // has no rows in a model without one
  int64_t tokens = 0;
  int64_t width = 0;
  float* out = nullptr;
  float table_scale = 1;
  float given_scale = 1;

  // The row of token_table, or kGiven. An id past the table takes its last row.
  OPSMITH_INLINE int64_t row_of(int64_t token) const {
    const int32_t id = ids == nullptr ? kGiven : ids[token];
    if (id == kGiven) return kGiven;
    const int64_t row = id < 0 ? previous[-1 - id] : id;
    return row < token_table.rows ? row : token_table.rows - 1;
  }

  OPSMITH_INLINE float value(int64_t token, int64_t row, int64_t column) const {
    const float embedded =
        row == kGiven ? given_scale * given.get(token * width + column) : table_scale * token_table.at(row, column);
    if (position_table.rows == 0 || positions[token] < 0) return embedded;
    const int64_t last = position_table.rows - 1;
    return embedded + position_table.at(positions[token] < last ? positions[token] : last, column);
  }
};

// RoPE rotates a head's pair number i by the token's position times frequencies[i]. This job makes the table that the
// layers read. A token's row is laid out as a head is, so that the elements which partial RoPE leaves can be taken for
// pairs with an angle of zero:
//
//   | cosines | sines | 1 1 1 | 0 0 0 |
//     rotated           unrotated
struct RopeTable {
  const int64_t* positions = nullptr;  // [tokens]
  const float* frequencies = nullptr;  // null in a model without RoPE
  int64_t frequency_stride = 0;        // from one token's to the next; 0 if all have the same
  float amplitude = 1;
  int64_t tokens = 0;
  int64_t size = 0;      // of a head
  float* out = nullptr;  // [tokens, size]
  int64_t unrotated = 0;

  // For each of size / 2 pairs. The angle is rounded to float32, as transformers' is.
  OPSMITH_INLINE void fill(int64_t token, int64_t pair) const {
    float* row = out + token * size;
    const int64_t pairs = (size - unrotated) / 2;
    if (pair >= pairs) {
      row[pairs + pair] = 1;
      row[size / 2 + pair] = 0;
      return;
    }
    const float angle = static_cast<float>(positions[token]) * frequencies[token * frequency_stride + pair];
    row[pair] = amplitude * cosf(angle);
    row[pairs + pair] = amplitude * sinf(angle);
  }
};

// out = activation(linear(norm(x))) * factor * scale + residual, for each of `tokens` rows. The factor and the residual
// are optional, are laid out as `out` is, and may be `out`.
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
  float scale = 1;
};

// Whether the 16-bit numbers that tensor cores would take beside `linear` are as precise as a model of type `type`.
inline bool is_as_precise(const Linear& linear, Type type) {
  return type != Type::kFloat32 && (linear.coded() || linear.weight.type == type);
}

// The same as a Product, for several matrices. With more than one, there is no residual. `x`, and the `out` of several
// matrices, are float32 unless the back end chose otherwise in StepTypes.
struct Projection {
  Matrices matrices;
  Norm norm;
  Floats x;
  int64_t tokens = 0;
  Activation activation = Activation::kIdentity;
  const float* residual = nullptr;
  Floats out;
  // Whether a back end may round the inputs to 16 bits, as a 16-bit model's stock code does.
  bool may_round_inputs = false;
  // Whether inputs and sums may pass float16's range, so that a back end must scale what it rounds to float16.
  bool exceeds_float16 = false;
  float scale = 1;  // of one matrix with no activation

  // The parts, run in order, do the whole job.
  OPSMITH_INLINE Product part(int index) const {
    Product product{matrices.parts[index], norm, x.as<float>(), tokens, activation, nullptr, residual, out,
                    matrices.outputs(),    scale};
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
  const int32_t* rows = nullptr;  // optional, without a delta: the row of `residual` for each of out's

  OPSMITH_INLINE float* row_for(int64_t token) const {
    return residual + (rows == nullptr ? token : rows[token]) * norm.width;
  }
};

// out = residual + scale * norm(x), with an RMSNorm, for each of `tokens` rows. The residual may be `out`.
struct NormedResidual {
  Norm norm;
  const float* x = nullptr;
  const float* residual = nullptr;
  float* out = nullptr;
  int64_t tokens = 0;
  float scale = 1;
};

// out[c] = norm(x)[order[c]] * factor[c], for each of `tokens` rows. The norm, the order and the factor are optional.
// The factor is laid out as `out` is, and may be `out`.
struct ColumnGather {
  Norm norm;
  const float* x = nullptr;  // [tokens, columns]
  const int32_t* order = nullptr;
  int64_t tokens = 0;
  int64_t columns = 0;
  const float* factor = nullptr;
  float* out = nullptr;
  int64_t out_stride = 0;

  // An index out of range takes the last column.
  OPSMITH_INLINE int64_t source_of(int64_t column) const {
    const int64_t source = order == nullptr ? column : int64_t{static_cast<uint32_t>(order[column])};
    return source < columns ? source : columns - 1;
  }

  OPSMITH_INLINE void store(int64_t token, int64_t column, float value) const {
    const int64_t index = token * out_stride + column;
    out[index] = factor == nullptr ? value : value * factor[index];
  }
};

struct Conversion {
  const float* from = nullptr;
  Floats to;
  int64_t count = 0;
};

// values = cap * tanh(values / cap), in place.
struct SoftCap {
  Floats values;
  int64_t count = 0;
  float cap = 0;

  OPSMITH_INLINE void apply(int64_t index) const { values.set(index, cap * tanhf(values.get(index) / cap)); }
};

// to[i] = from[rows[i]], for rows of `width` values.
struct RowGather {
  const float* from = nullptr;
  const int32_t* rows = nullptr;
  float* to = nullptr;
  int64_t row_count = 0;
  int64_t width = 0;
};

// Where a running maximum of scores starts. It is finite, so that masked scores give weights of 0 and not NaN.
inline constexpr float kLowestScore = -FLT_MAX;

OPSMITH_INLINE float weighted_mean(float weighted_sum, float total_weight) {
  return total_weight == 0.0F ? 0.0F : quick::divide(weighted_sum, total_weight);
}

// Norms each new token's queries and keys and applies RoPE to them, appends its keys and values to the KV cache, and
// attends. A query that sees no key gives zeros. The sequences are not part of the job, so that one graph serves many
// steps.
struct Attention {
  float* qkv = nullptr;         // [tokens, qkv_width]; may be overwritten
  Floats out;                   // [tokens, width]
  const float* rope = nullptr;  // optional; a RopeTable's
  int32_t batch = 0;            // which of the step's batches has this layer's cache and mask
  int32_t layer = 0;            // of that cache
  int64_t tokens = 0;
  Heads heads;
  Scoring scoring;

  OPSMITH_INLINE bool alters_heads() const { return rope != nullptr || scoring.query_norm.weight; }

  OPSMITH_INLINE float* query_of(int64_t token, int64_t head) const {
    return qkv + token * heads.qkv_width() + head * heads.size;
  }

  // A new token's key. Its value follows, key_width() on.
  OPSMITH_INLINE float* key_of(int64_t token, int64_t key_head) const {
    return query_of(token, heads.queries + key_head);
  }
};

}  // namespace opsmith::inference
