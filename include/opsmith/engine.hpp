// Generates tokens in a C++17 program, with no Python. Link the CMake target opsmith::opsmith; docs/cpp.md is the
// manual.
//
//   const opsmith::host::Engine engine("path/to/folder");
//   engine.stream({464, 3290}, {}, [](const opsmith::host::Output& output) { std::cout << output.token << ' '; });
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "opsmith/engine_abi.h"
#include "opsmith/host.hpp"

namespace opsmith::host {

using Tokens = std::vector<int32_t>;
using Logprob = OpsmithLogprob;

struct EngineOptions {
  Device device = cpu();
  std::optional<Type> dtype{};  // by default the checkpoint's
  std::string weights{};        // float16, bfloat16, int8, int4, fp8_e4m3 or fp6_e3m2; by default as dtype
  int64_t max_model_len = 0;    // by default the model's limit
  int64_t kv_cache_memory_bytes = 0;
  Op::Progress progress{};  // gets each line about an op that has to be built, and must not throw
};

// The names and defaults are vLLM's.
struct SamplingParams {
  double temperature = 1;  // 0 picks the best token
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  int64_t top_k = 0;  // 0 keeps all
  int64_t n = 1;
  int64_t min_tokens = 0;
  int64_t max_tokens = 16;
  std::optional<int64_t> logprobs{};  // how many of the best tokens to list beside each pick
  std::optional<uint64_t> seed{};
  Tokens stop_token_ids{};
  bool ignore_eos = false;
};

struct Request {
  Tokens prompt{};
  SamplingParams params{};
};

enum class Finish { kNone = OPSMITH_FINISH_NONE, kStop = OPSMITH_FINISH_STOP, kLength = OPSMITH_FINISH_LENGTH };

// One new token.
struct Output {
  size_t request = 0;  // its index in the call
  size_t sample = 0;   // below the request's n
  int32_t token = 0;
  Finish finish = Finish::kNone;    // another value on a sample's last token
  std::vector<Logprob> logprobs{};  // if asked for: the token's own, then the best tokens'
};

// One sample. A stop token is among its tokens.
struct Completion {
  Tokens tokens{};
  Finish finish = Finish::kNone;
  std::vector<std::vector<Logprob>> logprobs{};  // for each token, if asked for
};

// One model on one device. Copies share it, and calls from any number of threads join one batch. Throws Error.
class Engine {
 public:
  // The folder has config.json and safetensors files, as transformers saves them.
  explicit Engine(const std::string& folder, EngineOptions options = {}) {
    const OpsmithEngineOptions given = {OPSMITH_ENGINE_ABI_VERSION,
                                        options.device,
                                        options.dtype ? name_of(*options.dtype) : nullptr,
                                        detail::Packer::c_string(options.weights),
                                        options.max_model_len,
                                        options.kv_cache_memory_bytes};
    const char* name = detail::Packer::c_string(folder);
    OpsmithEngine* raw = nullptr;
    detail::throw_on_failure([&](OpsmithSink error) {
      return opsmith_engine_open(name, &given, detail::sink_of(options.progress), &raw, error);
    });
    raw_.reset(raw, opsmith_engine_close);
  }

  // Declared so that a move copies, and no Engine is ever empty.
  Engine(const Engine&) = default;
  Engine& operator=(const Engine&) = default;

  // The prompt's n samples.
  std::vector<Completion> generate(Tokens prompt, SamplingParams params = {}) const {
    return std::move(generate_batch({{std::move(prompt), std::move(params)}}).front());
  }

  // Each request's n samples.
  std::vector<std::vector<Completion>> generate_batch(const std::vector<Request>& requests) const {
    std::vector<std::vector<Completion>> results(requests.size());
    stream_batch(requests, [&](const Output& output) {
      results[output.request].resize(static_cast<size_t>(requests[output.request].params.n));
      Completion& completion = results[output.request][output.sample];
      completion.tokens.push_back(output.token);
      completion.finish = output.finish;
      if (!output.logprobs.empty()) completion.logprobs.push_back(output.logprobs);
    });
    return results;
  }

  // Calls receive(const Output&) on this thread for each new token. If it returns false or throws, the request ends.
  template <class Receive>
  void stream(Tokens prompt, SamplingParams params, Receive receive) const {
    stream_batch({{std::move(prompt), std::move(params)}}, std::move(receive));
  }

  template <class Receive>
  void stream_batch(const std::vector<Request>& requests, Receive receive) const {
    std::vector<OpsmithRequest> packed;
    packed.reserve(requests.size());
    for (const Request& request : requests) packed.push_back(pack(request));

    // No exception may pass through the library.
    std::exception_ptr thrown;
    auto guarded = [&](const OpsmithOutput& output) noexcept {
      try {
        return goes_on(receive, unpack(output));
      } catch (...) {
        thrown = std::current_exception();
        return false;
      }
    };
    const OpsmithReceiver receiver = [](const OpsmithOutput* output, void* closure) -> int32_t {
      return (*static_cast<decltype(guarded)*>(closure))(*output) ? 1 : 0;
    };
    detail::throw_on_failure([&](OpsmithSink error) {
      return opsmith_engine_generate(raw_.get(), packed.data(), static_cast<int64_t>(packed.size()), receiver, &guarded,
                                     error);
    });
    if (thrown) std::rethrow_exception(thrown);
  }

 private:
  static OpsmithRequest pack(const Request& request) {
    const SamplingParams& params = request.params;
    detail::require(params.logprobs.value_or(0) >= 0, "logprobs must not be negative");
    return {request.prompt.data(),
            static_cast<int64_t>(request.prompt.size()),
            params.temperature,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.top_k,
            params.n,
            params.min_tokens,
            params.max_tokens,
            params.logprobs.value_or(-1),
            params.seed.value_or(0),
            params.seed ? 1 : 0,
            params.ignore_eos ? 1 : 0,
            params.stop_token_ids.data(),
            static_cast<int64_t>(params.stop_token_ids.size())};
  }

  static Output unpack(const OpsmithOutput& output) {
    return {static_cast<size_t>(output.request), static_cast<size_t>(output.sample), output.token,
            static_cast<Finish>(output.finish),
            std::vector<Logprob>(output.logprobs, output.logprobs + output.logprob_count)};
  }

  template <class Receive>
  static bool goes_on(Receive& receive, const Output& output) {
    if constexpr (std::is_void_v<decltype(receive(output))>) {
      receive(output);
      return true;
    } else {
      return receive(output);
    }
  }

  std::shared_ptr<OpsmithEngine> raw_;
};

}  // namespace opsmith::host
