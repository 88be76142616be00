// Generates tokens for many requests at once, by continuous batching over a paged cache.
//
//   const std::vector<RequestId> ids = engine.add({{.tokens = prompt}});
//   for (bool done = false; !done;) {
//     for (const Output& output : engine.next(ids, resources)) done = output.finish != Finish::kNone;
//   }
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/model.hpp"
#include "engine/options.hpp"
#include "engine/request.hpp"
#include "runtime/memory.hpp"
#include "runtime/op_library.hpp"
#include "runtime/stream.hpp"

namespace opsmith::engine {

// Any number of threads may use one at once. It has no thread of its own: whoever waits runs the steps, for everyone.
// In a forked child, an engine on the CPU starts afresh with no requests, and one on a GPU throws Error.
class Engine {
 public:
  // Throws CallError for bad options.
  Engine(Model model, std::shared_ptr<runtime::Allocator> allocator, runtime::Stream stream,
         const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const Model& model() const { return model_; }

  // Adds all or none, and gives ascending ids. CallError(OPSMITH_INVALID_ARGUMENT) names the prompt and the cause.
  std::vector<RequestId> add(std::vector<Request> requests);

  // The new outputs of those requests, each sample's in order. `ids` must ascend and may include finished ones: they
  // are searched, not read through, so the same long list can be passed each time. Runs or awaits one step at most,
  // and so may return none. Only `isa` and `threads` of the resources are used.
  // A step that fails gives its samples kFailed, and the others go on. A request is forgotten once its last output
  // has been taken; if all of `ids` are forgotten, each gets one kAborted.
  std::vector<Output> next(std::span<const RequestId> ids, const runtime::Resources& resources);

  // Ends a request, or one of its samples, frees its pages and drops the outputs not yet taken. It gives no output,
  // never waits for a step, and is harmless for a finished or forgotten request.
  void abort(RequestId id, std::optional<int32_t> sample = {});

  Stats stats();

 private:
  class State;

  State& state();

  Model model_;
  std::shared_ptr<runtime::Allocator> allocator_;
  EngineOptions options_;
  std::atomic<State*> state_;
};

}  // namespace opsmith::engine
