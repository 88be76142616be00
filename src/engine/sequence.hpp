// One sample of a request: its tokens, and how much of them the cache holds.
//
//   0          prompt_length        known()     length()     max_length
//   | the prompt's | generated        | pending   |  to come    |
//   | computed: in the cache once the launched steps end |
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "engine/page_pool.hpp"
#include "engine/request.hpp"

namespace opsmith::engine {

// To the op, a token that is given by its embedding.
inline constexpr int32_t kEmbeddedToken = std::numeric_limits<int32_t>::min();

struct Sequence {
  enum class Stage : uint8_t {
    kHeld,  // new, or waiting for its request's first sample to compute the prompt
    kWaiting,
    kRunning,
    kEnded
  };

  std::shared_ptr<const Request> request;
  RequestId id = 0;
  int32_t sample = 0;
  uint64_t seed = 0;
  int64_t prompt_length = 0;
  int64_t max_length = 0;
  // Sequences share the pages of their common tokens if they have the same root. With none, it shares nothing.
  std::optional<PrefixId> root{};
  std::optional<PrefixId> restart_root{};  // takes its place at the model's restart length

  // The rest is the scheduler's to change.
  Stage stage = Stage::kHeld;
  std::vector<int32_t> generated{};
  int64_t pending = 0;      // tokens that launched steps sample, and that the host has not read yet
  int32_t pending_row = 0;  // of the last of them, in its step
  int64_t dropped = 0;      // tokens that were pending when it restarted, and are still to come
  int64_t computed = 0;
  std::vector<PageId> pages{};
  int64_t released_pages = 0;              // the first so many have left the sliding window, and their entries are 0
  int64_t published_pages = 0;             // the first so many have been published
  PrefixId prefix = 0;                     // which names those
  std::optional<int64_t> cached_tokens{};  // found when it first ran
  std::vector<std::shared_ptr<Sequence>> held{};  // the other samples, until this one has computed the prompt

  int64_t known() const { return prompt_length + std::ssize(generated); }
  int64_t length() const { return known() + pending; }
  int64_t sampled() const { return length() - prompt_length; }

  // As the op takes it: an id, kEmbeddedToken, or -1 - r for what row r of the step before samples.
  int32_t token(int64_t position) const {
    if (position < prompt_length) return request->tokens.empty() ? kEmbeddedToken : request->tokens[position];
    return position < known() ? generated[position - prompt_length] : -1 - pending_row;
  }
};

using SequencePtr = std::shared_ptr<Sequence>;

}  // namespace opsmith::engine
