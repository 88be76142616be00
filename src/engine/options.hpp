// How an engine is set up, and what it reports about itself.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "opsmith/abi.h"

namespace opsmith::engine {

struct EngineOptions {
  // The most that the cache may grow to. By default, a share of the memory that is free when the engine is made.
  std::optional<int64_t> kv_cache_bytes{};
  std::optional<int64_t> max_step_tokens{};  // by default 512 on the CPU and 4,096 on a GPU
  std::optional<int64_t> max_sequences{};    // in one step; by default 32 or 64 on the CPU and 256 on a GPU
  std::optional<int64_t> page_size{};  // positions, a power of two from 16; by default 16 on the CPU and 32 on a GPU
  bool shares_prefixes = true;         // among requests; the samples of one request always share
  // Queues a step before the tokens of the one before are known, so one step may run after the last stop token. By
  // default on a GPU only, since the CPU runs a step as it is queued.
  std::optional<bool> runs_ahead{};
};

// Fills in what is missing but the cache's size, for a model of that width. Throws CallError for a bad value.
EngineOptions with_defaults(EngineOptions options, int64_t width, OpsmithDevice device);

// As of the last step.
struct Stats {
  int64_t pages_in_use = 0;     // by sequences
  int64_t pages_cached = 0;     // by none, but kept for their contents until a page is needed
  int64_t pages_allocated = 0;  // that have memory
  int64_t page_limit = 0;
  int64_t page_bytes = 0;
  int64_t running = 0;  // sequences
  int64_t waiting = 0;
  std::vector<int64_t> steps{};  // indexed by the path that the op's `forward` returned
  int64_t preemptions = 0;
  int64_t computed_tokens = 0;    // that went through the model
  int64_t prefix_hit_tokens = 0;  // that did not, as their pages were in the cache
};

}  // namespace opsmith::engine
