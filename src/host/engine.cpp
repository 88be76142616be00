// The loader and the engine behind engine_abi.h.
#include "engine/engine.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "engine/loader.hpp"
#include "host/boundary.hpp"
#include "model/cast.hpp"
#include "opsmith/engine_abi.h"
#include "os/environment.hpp"
#include "os/user_path.hpp"
#include "runtime/isa.hpp"
#include "runtime/thread_pool.hpp"

struct OpsmithEngine {
  opsmith::runtime::ThreadPool pool{opsmith::usable_cores()};
  opsmith::runtime::Resources resources{.isa = opsmith::runtime::allowed_isa(), .threads = pool.threads()};
  std::optional<opsmith::engine::Engine> engine;
};

namespace opsmith {
namespace {

std::optional<int64_t> unless_zero(int64_t value) { return value == 0 ? std::nullopt : std::optional(value); }

engine::LoadOptions load_options_of(const OpsmithEngineOptions& options) {
  engine::LoadOptions load{.weights = options.weights != nullptr ? options.weights : "",
                           .max_model_len = unless_zero(options.max_model_len)};
  if (options.dtype == nullptr) return load;
  load.dtype = model::float_type_named(options.dtype);
  if (!load.dtype) runtime::refuse("dtype must be float32, float16 or bfloat16, but is " + printable(options.dtype));
  return load;
}

std::unique_ptr<OpsmithEngine> open_engine(const char* folder, const OpsmithEngineOptions& options,
                                           OpsmithSink progress) {
  if (options.abi_version != OPSMITH_ENGINE_ABI_VERSION) {
    runtime::refuse("the program was compiled for version " + std::to_string(options.abi_version) +
                    " of the engine's interface, but libopsmith has version " +
                    std::to_string(OPSMITH_ENGINE_ABI_VERSION) + "\n  fix: compile it again");
  }
  auto opened = std::make_unique<OpsmithEngine>();
  const std::shared_ptr<runtime::Allocator> allocator = runtime::system_allocator(options.device);
  const runtime::Stream stream(options.device);
  opened->resources.stream = stream.handle();
  const auto provide_op = [&](const std::string& name) { return open_library(name.c_str(), options.device, progress); };
  opened->engine.emplace(
      engine::load_model(user_path(folder), load_options_of(options), provide_op, *allocator, opened->resources, {}),
      allocator, stream, engine::EngineOptions{.kv_cache_bytes = unless_zero(options.kv_cache_memory_bytes)});
  return opened;
}

engine::Request request_of(const OpsmithRequest& given) {
  return {.tokens = std::vector(given.tokens, given.tokens + given.token_count),
          .params = {.temperature = given.temperature,
                     .top_p = given.top_p,
                     .min_p = given.min_p,
                     .repetition_penalty = given.repetition_penalty,
                     .top_k = given.top_k,
                     .n = given.n,
                     .min_tokens = given.min_tokens,
                     .max_tokens = given.max_tokens,
                     .logprobs = given.logprobs == -1 ? std::nullopt : std::optional(given.logprobs),
                     .seed = given.has_seed != 0 ? std::optional(given.seed) : std::nullopt,
                     .stop_token_ids = std::vector(given.stop_token_ids, given.stop_token_ids + given.stop_token_count),
                     .ignore_eos = given.ignore_eos != 0}};
}

// Returns whether the receiver wants more.
bool deliver(const engine::Output& output, int64_t request, OpsmithReceiver receive, void* closure) {
  if (!output.token) {
    throw runtime::CallError(output.finish == engine::Finish::kFailed ? output.status : int32_t{OPSMITH_FAILED},
                             "prompt " + std::to_string(request) + " failed: " + output.error);
  }
  std::vector<OpsmithLogprob> logprobs;
  logprobs.reserve(output.logprobs.size());
  for (const engine::Logprob& each : output.logprobs) logprobs.push_back({each.token, each.logprob, each.rank});
  OpsmithOutput sent = {
      request,        output.sample, *output.token, OPSMITH_FINISH_NONE, static_cast<int32_t>(logprobs.size()),
      logprobs.data()};
  if (output.finish == engine::Finish::kStop) sent.finish = OPSMITH_FINISH_STOP;
  if (output.finish == engine::Finish::kLength) sent.finish = OPSMITH_FINISH_LENGTH;
  return receive(&sent, closure) != 0;
}

void generate(OpsmithEngine& opened, std::span<const OpsmithRequest> given, OpsmithReceiver receive, void* closure) {
  engine::Engine& engine = *opened.engine;
  std::vector<engine::Request> requests(given.size());
  std::ranges::transform(given, requests.begin(), request_of);
  const std::vector<engine::RequestId> ids = engine.add(std::move(requests));
  const auto abort_all = [&] {
    for (const engine::RequestId id : ids) engine.abort(id);
  };

  int64_t unfinished = 0;
  for (const OpsmithRequest& request : given) unfinished += request.n;
  try {
    while (unfinished > 0) {
      for (const engine::Output& output : engine.next(ids, opened.resources)) {
        if (!deliver(output, std::ranges::lower_bound(ids, output.request) - ids.begin(), receive, closure)) {
          return abort_all();
        }
        if (output.finish != engine::Finish::kNone) --unfinished;
      }
    }
  } catch (const std::exception&) {
    abort_all();
    throw;
  }
}

}  // namespace
}  // namespace opsmith

int32_t opsmith_engine_open(const char* folder, const OpsmithEngineOptions* options, OpsmithSink progress,
                            OpsmithEngine** engine, OpsmithSink error) {
  return opsmith::status_of(error, [&] { *engine = opsmith::open_engine(folder, *options, progress).release(); });
}

int32_t opsmith_engine_generate(OpsmithEngine* engine, const OpsmithRequest* requests, int64_t count,
                                OpsmithReceiver receive, void* closure, OpsmithSink error) {
  return opsmith::status_of(
      error, [&] { opsmith::generate(*engine, {requests, static_cast<size_t>(count)}, receive, closure); });
}

void opsmith_engine_close(OpsmithEngine* engine) { delete engine; }
