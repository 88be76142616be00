// Checks a request against the model and the cache, and makes its sequences.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/model.hpp"
#include "engine/options.hpp"
#include "engine/request.hpp"
#include "engine/sequence.hpp"

namespace opsmith::engine {

struct Intake {
  const Model& model;
  const EngineOptions& options;
  int64_t page_limit;
  int64_t page_bytes;

  // One for each sample. `entropy` seeds a request that has no seed. Throws CallError(OPSMITH_INVALID_ARGUMENT).
  std::vector<SequencePtr> sequences_of(Request request, RequestId id, uint64_t entropy) const;
};

}  // namespace opsmith::engine
