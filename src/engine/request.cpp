#include "engine/request.hpp"

#include <limits>
#include <sstream>

#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

template <class Number>
void require_setting(bool holds, const char* name, const std::string& range, Number found) {
  if (holds) return;
  std::ostringstream message;
  message << name << " must be " << range << ", but is " << found;
  runtime::refuse(message.str());
}

}  // namespace

void check(const SamplingParams& params) {
  using Float = std::numeric_limits<float>;
  require_setting(params.temperature >= 0 && params.temperature <= Float::max(), "temperature",
                  "at least 0 and finite in float32", params.temperature);
  require_setting(params.top_p > 0 && params.top_p <= 1, "top_p", "above 0 and at most 1", params.top_p);
  require_setting(params.min_p >= 0 && params.min_p <= 1, "min_p", "from 0 to 1", params.min_p);
  require_setting(params.repetition_penalty >= Float::min() && params.repetition_penalty <= Float::max(),
                  "repetition_penalty", "above 0 and finite in float32", params.repetition_penalty);
  require_setting(params.top_k >= -1, "top_k", "at least 1, or 0 for all tokens", params.top_k);
  require_setting(params.n >= 1 && params.n <= kMaxSamples, "n", "from 1 to " + std::to_string(kMaxSamples), params.n);
  require_setting(params.min_tokens >= 0, "min_tokens", "at least 0", params.min_tokens);
  if (const auto most = params.max_tokens) {
    require_setting(*most >= 1, "max_tokens", "at least 1", *most);
    require_setting(params.min_tokens <= *most, "min_tokens", "at most max_tokens, " + std::to_string(*most),
                    params.min_tokens);
  }
  if (const auto count = params.logprobs) {
    require_setting(*count >= 0 && *count <= kMaxLogprobs, "logprobs", "from 0 to " + std::to_string(kMaxLogprobs),
                    *count);
  }
  for (const int32_t token : params.stop_token_ids) {
    require_setting(token >= 0, "each of stop_token_ids", "at least 0", token);
  }
}

}  // namespace opsmith::engine
