// What a Generation is to do. Names are transformers'. Addresses are on the model's device, and outlive the generation.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "opsmith/tensor.hpp"

namespace opsmith::engine {

// Without its padding.
struct Prompt {
  int64_t length = 0;
  std::vector<int32_t> tokens{};
  const float* embeddings = nullptr;  // [length, width], in place of tokens
  std::vector<int32_t> penalized{};
  int64_t spared = 0;  // so many new tokens, the first ones, are never penalized
  int64_t copies = 1;  // the rows that start from it, which share its full pages
  // The learned position of the first new token, if the prompt has its own already. RoPE counts from 0 regardless.
  std::optional<int64_t> next_position{};
};

// Tokens that cannot be picked as the new tokens from `first` up to, but without, `end`.
struct Ban {
  std::vector<int32_t> tokens{};
  int64_t first = 0;
  int64_t end = 0;
};

// Logits processors that one pass of the op's sampler applies, in its order.
struct Rules {
  std::vector<Ban> bans{};
  double repetition_penalty = 1;
  double temperature = 1;
  double min_p = 0;  // a negative one comes after top-p
  int64_t top_k = 0;
  double top_p = 1;
  int64_t min_kept = 1;  // more only for beams
};

struct BeamOptions {
  enum class EarlyStopping : uint8_t { kHeuristic, kOnceFull, kNever };

  int64_t count = 1;
  int64_t returned = 1;
  double length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::kHeuristic;
  bool like_scorer = false;  // by the rules of BeamSearchScorer, which transformers used before 4.50
  bool sorts_draws = true;   // if not, the first drawn count as the best
};

struct GenerationPlan {
  std::vector<Prompt> prompts{};
  int64_t max_tokens = 1;
  std::vector<int32_t> stop_tokens{};
  std::optional<int64_t> pad_token{};  // what a finished row gets; with none it goes on picking
  std::vector<Rules> stages{};         // one, or without beams two
  bool penalizes_prompt_once = false;  // the prompt's tokens count only against the first new one
  std::optional<BeamOptions> beams{};

  // Classifier-free guidance, if there is a negative prompt for each row.
  std::vector<Prompt> negatives{};
  double guidance_scale = 1;
  bool guidance_normalizes = false;

  bool computes_finished = false;  // finished rows stay in the batch, as in transformers
  bool prefills_at_once = false;   // all rows' whole prompts are one step, so that their hidden states can be had
  bool keeps_pages = false;        // also those that have left a sliding window
  bool stable_sort = true;

  const float* frequencies = nullptr;  // RoPE's, if any
  int64_t rope_pairs = 0;              // how many
  double amplitude = 1;
  void* logits = nullptr;  // [rows + negatives, vocabulary]
  Type logits_type = Type::kFloat32;
  // Optional, [rows, vocabulary]: what is picked from in place of the logits. Guidance writes it, and the caller may
  // before each pick. For beams it holds logprobs.
  float* scores = nullptr;
  const float* noise = nullptr;  // [rows, vocabulary] standard exponential draws, or null to pick the best

  int64_t rows() const {
    int64_t count = 0;
    for (const Prompt& prompt : prompts) count += prompt.copies;
    return count;
  }
};

}  // namespace opsmith::engine
