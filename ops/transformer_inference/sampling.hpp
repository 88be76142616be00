// The job that picks tokens.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/floats.hpp"

namespace opsmith::inference {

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
