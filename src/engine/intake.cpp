#include "engine/intake.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "engine/page_tables.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {
namespace {

using runtime::refuse;
using std::to_string;

// The op's lengths are int32.
constexpr int64_t kMaxPositions = int64_t{1} << 30;

int64_t checked_prompt_length(const Request& request, const Model& model) {
  if (request.tokens.empty() && request.embeddings.empty()) refuse("the prompt is empty; it needs at least one token");
  if (request.embeddings.empty()) {
    const auto stray =
        std::ranges::find_if(request.tokens, [&](int32_t token) { return token < 0 || token >= model.embeddings; });
    if (stray != request.tokens.end()) {
      refuse("the prompt has the token " + to_string(*stray) + " at position " +
             to_string(stray - request.tokens.begin()) + ", but the model's tokens are 0 to " +
             to_string(model.embeddings - 1));
    }
    return std::ssize(request.tokens);
  }
  if (!request.tokens.empty()) refuse("the prompt has both tokens and embeddings; give one of them");
  if (std::ssize(request.embeddings) % model.width != 0) {
    refuse("the prompt's embeddings have " + to_string(request.embeddings.size()) +
           " values, which is no multiple of the model's width, " + to_string(model.width));
  }
  const auto stray = std::ranges::find_if(request.embeddings, [](float value) { return !std::isfinite(value); });
  if (stray != request.embeddings.end()) {
    refuse("the prompt's embedding at position " + to_string((stray - request.embeddings.begin()) / model.width) +
           " is not finite");
  }
  return std::ssize(request.embeddings) / model.width;
}

int64_t checked_max_length(const Request& request, int64_t prompt_length, const Intake& intake) {
  const int64_t room = std::min(intake.model.max_length, kMaxPositions / 2);
  if (prompt_length >= room) {
    refuse("the prompt has " + to_string(prompt_length) + " tokens, but the model takes " + to_string(room) +
           " with at least one new token; shorten the prompt");
  }
  const std::optional<int64_t> max_tokens = request.params.max_tokens;
  const int64_t wanted = prompt_length + std::min(max_tokens.value_or(room), room - prompt_length);

  // The last token never enters the cache.
  const int64_t page_size = *intake.options.page_size;
  const auto pages = [&](int64_t length) { return pages_needed(length - 1, page_size, intake.model.window); };
  if (pages(wanted) <= intake.page_limit) return wanted;
  const int64_t least =
      max_tokens ? wanted : prompt_length + std::clamp<int64_t>(request.params.min_tokens, 1, room - prompt_length);
  if (pages(least) <= intake.page_limit) return intake.page_limit * page_size + 1;
  refuse("the prompt's " + to_string(prompt_length) + " tokens and " + to_string(least - prompt_length) +
         " new ones need " + to_string(pages(least) * intake.page_bytes) + " bytes of KV cache, but its limit is " +
         to_string(intake.page_limit * intake.page_bytes) +
         "; shorten the prompt, lower max_tokens or raise the limit");
}

// 0 for a prompt with RoPE's first frequencies, and otherwise a length that has the same ones as the prompt.
int64_t rope_stage(const std::optional<model::Rope>& rope, int64_t prompt_length) {
  if (!rope || prompt_length < rope->steady_below()) return 0;
  // LongRoPE's change only once.
  const int64_t first = rope->steady_below();
  return rope->frequencies(prompt_length) == rope->frequencies(first) ? first : prompt_length;
}

// A root stands for all that the keys and values depend on besides the tokens. Odd ones are common to requests, and
// even ones belong to one.
std::optional<PrefixId> common_root(const Request& request, int64_t prompt_length, const Intake& intake) {
  if (!intake.options.shares_prefixes || !request.embeddings.empty()) return std::nullopt;
  return -1 - 2 * rope_stage(intake.model.rope, prompt_length);
}

std::optional<PrefixId> root_of(const Request& request, RequestId id, const Intake& intake) {
  if (const std::optional<PrefixId> root = common_root(request, std::ssize(request.tokens), intake)) return root;
  if (request.params.n > 1) return -2 - 2 * id;
  return std::nullopt;
}

}  // namespace

std::vector<SequencePtr> Intake::sequences_of(Request request, RequestId id, uint64_t entropy) const {
  check(request.params);
  Sequence sequence{.request = nullptr, .id = id, .seed = request.params.seed.value_or(entropy)};
  sequence.prompt_length = checked_prompt_length(request, model);
  sequence.max_length = checked_max_length(request, sequence.prompt_length, *this);
  sequence.root = root_of(request, id, *this);
  sequence.restart_root = common_root(request, model.restart_length(), *this);
  sequence.request = std::make_shared<const Request>(std::move(request));

  // 2^64 over the golden ratio: no sample has the stream of a nearby seed.
  constexpr uint64_t kSeedStride = 0x9e3779b97f4a7c15;
  std::vector<SequencePtr> samples;
  for (; sequence.sample < sequence.request->params.n; ++sequence.sample, sequence.seed += kSeedStride) {
    samples.push_back(std::make_shared<Sequence>(sequence));
  }
  return samples;
}

}  // namespace opsmith::engine
