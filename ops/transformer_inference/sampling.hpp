// The job that picks a token for each row of logits. sampling_rules.hpp says how.
#pragma once

#include <cstdint>

#include "common/floats.hpp"

namespace opsmith::inference {

inline constexpr int64_t kMaxLogprobs = 20;

// Laid out as a row of the tensor `settings`.
struct SamplingSettings {
  double temperature = 1;  // 0 for the best token
  double top_k = 0;        // 0 for no limit
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;

  bool operator==(const SamplingSettings&) const = default;
};

// What a mark does to a token's score.
enum class Mark : uint8_t { kPenalize = 0, kForbid = 1 };

// A `sampling` handle's tensors: each row has settings, a random stream and marks of its own.
struct RowRequests {
  const SamplingSettings* settings = nullptr;
  const int64_t* streams = nullptr;      // [rows, 2]: a seed and a draw number, or a row of the job's noise
  const int32_t* mark_starts = nullptr;  // optional; [2 * rows + 1]: a row's penalized tokens, then its forbidden ones
  const int32_t* marks = nullptr;        // a token, or -1 - i for previous[i]
  const int32_t* previous = nullptr;
  int32_t* picks = nullptr;       // [3, rows]: the token, whether the scores were invalid, and the token's rank
  int32_t* top_tokens = nullptr;  // optional; [rows, 1 + top_count], as is top_logprobs
  float* top_logprobs = nullptr;
  int64_t top_count = 0;

  bool operator==(const RowRequests&) const = default;
};

enum SequenceStatus : int64_t { kRunning = 0, kFinished = 1, kInvalidScores = 2 };

// A `sampler` handle's tensors: the rows share their settings, and each pick updates its row's state.
struct Generation {
  SamplingSettings settings;
  uint8_t* seen = nullptr;  // [rows, vocabulary]: the tokens that are penalized
  const int64_t* stop_tokens = nullptr;
  int64_t stop_count = 0;
  bool forbid_stop = false;
  int64_t pad_token = 0;
  int64_t* status = nullptr;
  int64_t* tokens = nullptr;

  bool operator==(const Generation&) const = default;
};

// The sizes that a `sampling` handle's arguments are checked against. They are cleared in a job, so that steps which
// launch the same kernels compare equal.
struct SamplingExtents {
  int64_t scratch = 0;
  int64_t noise_rows = 0;
  int64_t noise_width = 0;
  int64_t marks = 0;
  int64_t previous = 0;

  bool operator==(const SamplingExtents&) const = default;
};

struct Sampling {
  Floats logits;  // [rows, vocabulary]; only read
  int64_t rows = 0;
  int64_t vocabulary = 0;
  const float* noise = nullptr;  // optional; [any, vocabulary] standard exponential draws
  float* scratch = nullptr;
  // Whether top-p's sort is stable, so that a tie's lower tokens are dropped first. A GPU's always is.
  bool stable_sort = false;
  // One of these two is filled in.
  RowRequests requests;
  Generation generation;
  SamplingExtents extents;

  bool operator==(const Sampling&) const = default;

  OPSMITH_INLINE bool is_generation() const { return generation.status != nullptr; }

  OPSMITH_INLINE SamplingSettings settings_of(int64_t row) const {
    return is_generation() ? generation.settings : requests.settings[row];
  }

  OPSMITH_INLINE bool has_marks(int64_t row) const {
    if (is_generation()) return generation.forbid_stop || generation.settings.repetition_penalty != 1;
    return requests.mark_starts != nullptr && requests.mark_starts[2 * row] != requests.mark_starts[2 * row + 2];
  }

  // Calls visit(token, mark) for every `stride`th of the row's marks from `first` on, penalties first. A token may come
  // more than once. Those in `seen` are left to the caller.
  template <class Visit>
  OPSMITH_INLINE void for_each_mark(int64_t row, int first, int stride, Visit visit) const {
    const auto visit_valid = [&](int64_t token, Mark mark) {
      if (token >= 0 && token < vocabulary) visit(static_cast<int32_t>(token), mark);
    };
    for (int64_t index = first; generation.forbid_stop && index < generation.stop_count; index += stride)
      visit_valid(generation.stop_tokens[index], Mark::kForbid);
    if (requests.mark_starts == nullptr) return;
    const int64_t forbidden = requests.mark_starts[2 * row + 1];
    const int64_t end = requests.mark_starts[2 * row + 2];
    for (int64_t index = int64_t{requests.mark_starts[2 * row]} + first; index < end; index += stride) {
      const int32_t mark = requests.marks[index];
      visit_valid(mark >= 0 ? mark : requests.previous[-1 - mark], index < forbidden ? Mark::kPenalize : Mark::kForbid);
    }
  }

  // `invalid` says that the scores were no distribution, and `drawn` that the row was not greedy.
  OPSMITH_INLINE void record(int64_t row, int32_t token, bool invalid, bool drawn) const {
    if (!is_generation()) {
      requests.picks[row] = token;
      requests.picks[rows + row] = invalid ? 1 : 0;
      requests.picks[2 * rows + row] = 0;
      return;
    }
    int64_t& status = generation.status[row];
    if (status == kRunning && invalid && drawn) status = kInvalidScores;
    generation.tokens[row] = status == kRunning ? token : generation.pad_token;
    if (status != kRunning) return;
    generation.seen[row * vocabulary + token] = 1;
    for (int64_t index = 0; index < generation.stop_count; ++index) {
      if (generation.stop_tokens[index] == token) status = kFinished;
    }
  }

  // Column 0 is the pick's.
  OPSMITH_INLINE void record_logprob(int64_t row, int64_t column, int32_t token, float logprob) const {
    requests.top_tokens[row * (1 + requests.top_count) + column] = token;
    requests.top_logprobs[row * (1 + requests.top_count) + column] = logprob;
  }

  // For logits that are no distribution.
  OPSMITH_INLINE void record_no_logprobs(int64_t row) const {
    for (int64_t column = 0; column <= requests.top_count; ++column)
      record_logprob(row, column, requests.picks[row], reinterpret_bits<float>(0x7fc00000U));
  }
};

// The floats of scratch that the back end needs. It grows with both, and is at most 2 * rows * vocabulary.
int64_t sampling_scratch_floats(int64_t rows, int64_t vocabulary);

}  // namespace opsmith::inference
