// What a caller asks of the engine, and what it gets back. Names, defaults and finish reasons are vLLM's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "opsmith/abi.h"

namespace opsmith::engine {

using RequestId = int64_t;

inline constexpr int64_t kMaxSamples = 16384;
inline constexpr int64_t kMaxLogprobs = 20;

struct SamplingParams {
  double temperature = 1;  // below 1e-5 picks the best token
  double top_p = 1;        // above 0
  double min_p = 0;
  double repetition_penalty = 1;  // on the prompt's tokens and the new ones
  int64_t top_k = 0;              // 0 or -1 keeps all
  int64_t n = 1;                  // samples, which share the prompt's pages
  int64_t min_tokens = 0;         // until then, the model's eos tokens and stop_token_ids cannot be picked
  // Capped by the model's length. With none, a sample may also go on until it alone fills the cache.
  std::optional<int64_t> max_tokens = 16;
  std::optional<int64_t> logprobs{};  // how many of the best tokens to list beside the pick
  std::optional<uint64_t> seed{};
  std::vector<int32_t> stop_token_ids{};
  bool ignore_eos = false;
};

struct Request {
  std::vector<int32_t> tokens{};
  std::vector<float> embeddings{};  // [length, width], in place of tokens
  SamplingParams params{};
};

enum class Finish : uint8_t { kNone, kStop, kLength, kAborted, kFailed };

struct Logprob {
  int32_t token = 0;
  float logprob = 0;  // by the log-softmax of the raw logits
  int32_t rank = 0;   // from 1
};

// One new token of one sample, or its end, or both. A stop token is among the tokens.
struct Output {
  RequestId request = 0;
  int32_t sample = 0;
  std::optional<int32_t> token{};  // none with kAborted and kFailed
  Finish finish = Finish::kNone;
  std::string error{};              // with kFailed
  int32_t status = OPSMITH_OK;      // with kFailed: OPSMITH_OUT_OF_MEMORY, or another of abi.h's
  std::vector<Logprob> logprobs{};  // if asked for: the pick, then the best tokens
  int64_t cached_tokens = 0;        // of the prompt, which this sample found in the cache
};

// Throws CallError(OPSMITH_INVALID_ARGUMENT), naming the setting.
void check(const SamplingParams& params);

}  // namespace opsmith::engine
