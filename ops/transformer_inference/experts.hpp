// A mixture of experts (MoE), as data and as jobs. A router picks `top_k` experts for each token. The picks are sorted
// by expert into slots, so that an expert's rows are one range, and a grouped GEMM reads only the chosen experts:
//
//   token          0      1      2            slot            0 1 | 2 | (none) | 3 4 5
//   picks          3 0    0 3    1 3          slot's token    0 1 | 2 |        | 0 1 2
//   slots          3 0    1 4    2 5          ends              2   3      3         6
#pragma once

#include <cstdint>

#include "model.hpp"

namespace opsmith::inference {

inline constexpr int32_t kMaxExperts = 1024;
inline constexpr int32_t kMaxTopK = 32;

// Which experts each token goes to. Everything lies on the device, and the host never reads it.
struct Routes {
  int64_t tokens = 0;
  int32_t experts = 0;
  int32_t top_k = 0;
  float* weights = nullptr;        // [tokens, top_k], best first
  int32_t* slots = nullptr;        // [tokens, top_k]
  int32_t* slot_tokens = nullptr;  // [tokens * top_k]; ascending within an expert
  int64_t* ends = nullptr;         // [experts]; expert e has the slots from ends[e - 1] up to ends[e]
};

// The weights are the top_k largest of softmax(logits), and the lower index wins a tie. Any logits give valid routes,
// and a NaN among them gives NaN weights.
struct Routing {
  const float* logits = nullptr;  // [tokens, experts]
  bool normalizes = false;        // whether a token's weights are then scaled to add up to 1
  Routes routes;
};

// out[slot] = activation(matrices[the slot's expert](norm(x[slot_tokens[slot]]))), gated as in a Projection. The norm
// is optional. Without slot_tokens, x has a row for each slot. Rows of `out` from the last expert's end on are not
// written.
struct GroupedProjection {
  ExpertMatrices matrices;
  Norm norm = {};
  Floats x;
  int64_t x_rows = 0;
  const int32_t* slot_tokens = nullptr;
  const int64_t* ends = nullptr;
  int64_t slots = 0;
  int64_t max_group = 0;  // no expert has more slots
  Activation activation = Activation::kIdentity;
  Floats out;
  bool may_round_inputs = false;
};

// out[t] = residual[t] + sum over k of weights[t, k] * rows[slots[t, k]] + sigmoid(shared_gate[t]) * shared[t], added
// in that order. The residual is optional and may be `out`; the shared expert's term is optional.
struct WeightedSum {
  Routes routes = {};
  Floats rows = {};  // [tokens * top_k, width]
  int64_t width = 0;
  const float* residual = nullptr;
  const float* shared = nullptr;       // [tokens, width]
  const float* shared_gate = nullptr;  // [tokens]
  Floats out;
};

}  // namespace opsmith::inference
