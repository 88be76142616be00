#include "engine/engine.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <thread>

#include "hashing.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

namespace opsmith::engine {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int32_t kEos = 3;
constexpr int64_t kMaxLength = 100;
constexpr int64_t kRopeScalesFrom = 45;
constexpr int64_t kPageBytes = 2 * 16 * 2 * 4;

Model hashing_model(int64_t window = 0, bool restarts = false) {
  const auto op = runtime::OpLibrary::load(HASHING_OP, runtime::kCpu);
  const OpsmithValue argument{OPSMITH_INT, 0, {.integer = window}};
  auto handle = std::get<runtime::OwnedHandle>(op->call(*op->find("model"), {}, {&argument, 1}));
  return {.op = op,
          .handle = std::make_shared<runtime::OwnedHandle>(std::move(handle)),
          .layers = 1,
          .key_heads = 1,
          .head_size = 2,
          .width = 2,
          .vocabulary = kVocabulary,
          .embeddings = kFailingToken + 1,
          .window = window,
          .max_length = kMaxLength,
          .eos_tokens = {kEos},
          .rope = model::Rope({0}, 1, kRopeScalesFrom,
                              [](int64_t length) { return std::vector{static_cast<float>(length)}; }),
          .restarts_rope = restarts};
}

// Its arenas move as they grow, and it can be made to refuse.
struct ScarceMemory : runtime::Allocator {
  struct LimitedArena : runtime::Arena {
    LimitedArena(std::unique_ptr<Arena> arena, const size_t& bytes) : inner(std::move(arena)), most(bytes) {}
    std::byte* grow(size_t bytes, runtime::Stream& stream) override {
      if (bytes > most) throw runtime::CallError(OPSMITH_OUT_OF_MEMORY, "no room to grow");
      return inner->grow(bytes, stream);
    }
    std::unique_ptr<Arena> inner;
    const size_t& most;
  };

  runtime::Buffer allocate(size_t bytes) override {
    if (bytes > largest_buffer) throw runtime::CallError(OPSMITH_OUT_OF_MEMORY, "no room for a buffer");
    ++allocations;
    on_allocate();
    return system->allocate(bytes);
  }
  runtime::Buffer allocate_host(size_t bytes) override { return allocate(bytes); }
  std::unique_ptr<runtime::Arena> reserve(size_t most) override {
    return std::make_unique<LimitedArena>(Allocator::reserve(most), largest_arena);
  }
  size_t available() override { return 1 << 20; }

  std::shared_ptr<Allocator> system = runtime::system_allocator(runtime::kCpu);
  size_t largest_buffer = SIZE_MAX;
  size_t largest_arena = SIZE_MAX;
  int64_t allocations = 0;
  std::function<void()> on_allocate = [] {};
};

struct Sample {
  Tokens tokens{};
  Finish finish = Finish::kNone;
  std::string error{};

  bool operator==(const Sample&) const = default;
};

// What the model gives one sample alone, with no pages, steps or batch.
Sample alone(const Request& request, int32_t index, int64_t window = 0, bool restarts = false) {
  const SamplingParams& params = request.params;
  Tokens tokens = request.tokens;
  for (size_t at = 1; at < request.embeddings.size(); at += 2)
    tokens.push_back(static_cast<int>(request.embeddings[at]));
  const int64_t prompt = std::ssize(tokens);
  uint64_t seen = 0;
  for (const int32_t token : request.tokens) seen |= uint64_t{1} << token;
  const auto stops = [&](int32_t token) { return std::ranges::count(params.stop_token_ids, token) > 0; };

  Sample sample;
  std::vector<uint64_t> keys;
  for (int64_t at = 0; sample.finish == Finish::kNone; ++at) {
    const int64_t restart = restarts && std::ssize(tokens) >= kRopeScalesFrom ? kRopeScalesFrom : 0;
    const int64_t length = std::max({at + 1, prompt, restart});
    uint64_t key = mix(mix(tokens[at], at), length < kRopeScalesFrom ? 0 : length);
    for (int64_t before = 0; before < at; ++before) {
      if (window == 0 || at - before < window) key = key * 31 + keys[before];
    }
    keys.push_back(key);
    const int64_t draw = at + 1 - prompt;
    if (at + 1 < std::ssize(tokens)) continue;
    if (params.temperature > 0) key = mix(mix(key, *params.seed + 0x9e3779b97f4a7c15 * index), draw);
    auto token = static_cast<int32_t>(mix(key, params.repetition_penalty == 1 ? 0 : seen) % kVocabulary);
    while (draw < params.min_tokens && (token == kEos || stops(token))) token = (token + 1) % kVocabulary;
    tokens.push_back(token);
    sample.tokens.push_back(token);
    seen |= uint64_t{1} << token;
    if (draw + 1 == params.max_tokens || length + 1 == kMaxLength) sample.finish = Finish::kLength;
    if ((token == kEos && !params.ignore_eos) || stops(token)) sample.finish = Finish::kStop;
    if (restarts && std::ssize(tokens) == kRopeScalesFrom) {
      keys.clear();
      at = -1;
    }
  }
  return sample;
}

Request greedy(Tokens tokens, std::optional<int64_t> max_tokens = 16) {
  return {.tokens = std::move(tokens), .params = {.temperature = 0, .max_tokens = max_tokens, .ignore_eos = true}};
}

// Prompts often start alike.
std::vector<Request> random_requests(uint32_t seed, size_t count) {
  std::mt19937 random(seed);
  const auto below = [&](uint32_t limit) { return static_cast<int32_t>(random() % limit); };
  std::vector<Request> requests(count);
  for (Request& request : requests) {
    request.tokens.resize(1 + below(2 + below(2) * 20 + below(2) * 40));
    for (int32_t& token : request.tokens) token = below(40) == 0 ? 1 : 0;
    if (below(5) == 0) {
      for (const int32_t token : std::exchange(request.tokens, {})) {
        request.embeddings.insert(request.embeddings.end(), {0, static_cast<float>(token)});
      }
    }
    request.params = {.temperature = below(3) / 2.0,
                      .repetition_penalty = 1.0 + below(2),
                      .n = 1 + below(5) / 2,
                      .max_tokens = 1 + below(50),
                      .seed = random(),
                      .stop_token_ids = {below(kVocabulary)},
                      .ignore_eos = below(2) == 0};
    request.params.min_tokens = below(2) * *request.params.max_tokens / 2;
  }
  return requests;
}

class Engines : public testing::TestWithParam<bool> {
 protected:
  using Samples = std::map<std::pair<RequestId, int32_t>, Sample>;

  void start(EngineOptions options = {}, int64_t window = 0, bool restarts = false) {
    options.runs_ahead = GetParam();
    window_ = window;
    restarts_ = restarts;
    engine_.emplace(hashing_model(window, restarts), memory_, runtime::Stream(runtime::kCpu), options);
  }

  Samples finish(const std::vector<RequestId>& ids, int64_t count) {
    Samples samples;
    while (count > 0) {
      for (const Output& output : engine_->next(ids, {})) {
        Sample& sample = samples[{output.request - ids.front(), output.sample}];
        EXPECT_EQ(sample.finish, Finish::kNone);
        if (output.token) sample.tokens.push_back(*output.token);
        sample.finish = output.finish;
        sample.error = output.error;
        if (output.finish != Finish::kNone) --count;
      }
    }
    return samples;
  }

  Sample generate(const Request& request) { return finish(engine_->add({request}), 1).begin()->second; }

  void expect_as_alone(const std::vector<Request>& requests) {
    Samples expected;
    for (RequestId id = 0; id < std::ssize(requests); ++id) {
      for (int32_t index = 0; index < requests[id].params.n; ++index) {
        expected[{id, index}] = alone(requests[id], index, window_, restarts_);
      }
    }
    EXPECT_TRUE(finish(engine_->add(requests), std::ssize(expected)) == expected);
  }

  std::string refusal_of(const Request& request) {
    try {
      engine_->add({greedy({1}), request});
    } catch (const runtime::CallError& error) {
      return error.status() == OPSMITH_INVALID_ARGUMENT ? error.what() : "";
    }
    return "";
  }

  std::shared_ptr<ScarceMemory> memory_ = std::make_shared<ScarceMemory>();
  std::optional<Engine> engine_;
  int64_t window_ = 0;
  bool restarts_ = false;
};

INSTANTIATE_TEST_SUITE_P(, Engines, testing::Bool(), [](const auto& test) { return test.param ? "ahead" : "in_turn"; });

TEST_P(Engines, TokensDependOnNothingButTheRequest) {
  int64_t preemptions = 0;
  int64_t hits = 0;
  for (uint32_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    start({.kv_cache_bytes = (8 + seed % 4) * kPageBytes,
           .max_step_tokens = 1 + seed * 7 % 64,
           .max_sequences = 1 + seed % 7 * 2,
           .page_size = seed > 20 ? 32 : 16,
           .shares_prefixes = seed % 5 != 0},
          seed % 3 == 2 ? 2 * seed - 3 : 0, seed % 4 < 2);
    const std::vector<Request> requests = random_requests(seed, 16);
    std::vector<Request> spoilers(seed % 2 * 3, greedy(Tokens(40, 0)));
    for (Request& spoiler : spoilers) spoiler.tokens.push_back(kNanToken);
    const std::vector<RequestId> spoiled = engine_->add(spoilers);
    expect_as_alone(requests);
    for (const RequestId id : spoiled) engine_->abort(id);
    const Stats stats = engine_->stats();
    EXPECT_EQ(stats.pages_in_use + stats.running + stats.waiting, 0);
    preemptions += stats.preemptions;
    hits += stats.prefix_hit_tokens;
  }
  EXPECT_GT(preemptions, 5);
  EXPECT_GT(hits, 1000);
}

TEST_P(Engines, ThreadsShareStepsAndAbortOnlyTheirOwn) {
  start({.kv_cache_bytes = 16 * kPageBytes, .max_step_tokens = 32});
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (uint32_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([this, thread] {
      for (uint32_t round = 0; round < 8; ++round) {
        const std::vector<RequestId> dropped = engine_->add(random_requests(round, 1));
        expect_as_alone(random_requests(100 * thread + round, 2));
        engine_->abort(dropped[0]);
        EXPECT_LE(engine_->stats().pages_in_use, 16);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(engine_->stats().pages_in_use, 0);
}

TEST_P(Engines, ReportsAPrefixHitAndSeedsUnseededRequestsApart) {
  start();
  const Request request{.tokens = Tokens(40, 1), .params = {.ignore_eos = true}};
  const Sample first = generate(request);
  EXPECT_NE(generate(request).tokens, first.tokens);
  const std::vector<RequestId> ids = engine_->add({request});
  std::vector<Output> outputs;
  while (outputs.empty()) outputs = engine_->next(ids, {});
  EXPECT_EQ(outputs[0].cached_tokens, 32);
}

TEST_P(Engines, AbortingASampleLeavesTheOthers) {
  start({.max_step_tokens = 8});
  const Request request{.tokens = Tokens(40, 1), .params = {.n = 3, .seed = 5, .ignore_eos = true}};
  for (int turns = 0; turns < 10; ++turns) {
    const std::vector<RequestId> other = engine_->add({greedy({2}, 60)});
    const std::vector<RequestId> ids = engine_->add({request});
    for (int turn = 0; turn < turns; ++turn) engine_->next(other, {});
    for (const int32_t sample : {0, 2, 2, 3, -1}) engine_->abort(ids[0], sample);
    EXPECT_TRUE(finish(ids, 1) == (Samples{{{0, 1}, alone(request, 1)}}));
    engine_->abort(other[0]);
    EXPECT_EQ(engine_->stats().pages_in_use, 0);
    EXPECT_EQ(engine_->next(other, {}).at(0).finish, Finish::kAborted);
  }
}

TEST_P(Engines, RefusesABadCallWholeAndSaysWhy) {
  start({.kv_cache_bytes = 4 * kPageBytes});
  const auto with = [](const SamplingParams& params) { return Request{.tokens = {1}, .params = params}; };
  const std::pair<Request, const char*> cases[] = {
      {{}, "prompt 1: the prompt is empty"},
      {greedy(Tokens(kMaxLength, 1)), "has 100 tokens, but the model takes 100 with at least one new"},
      {greedy({1, 42}), "the token 42 at position 1, but the model's tokens are 0 to 41"},
      {greedy({-1}), "the token -1"},
      {greedy(Tokens(60, 1), 6), "60 tokens and 6 new ones need 1280 bytes of KV cache, but its limit is 1024"},
      {greedy(Tokens(65, 1), {}), "65 tokens and 1 new"},
      {{.embeddings = {1, 2, 3}}, "no multiple of the model's width"},
      {{.embeddings = {1, 2, 3, NAN}}, "position 1 is not finite"},
      {{.tokens = {1}, .embeddings = {1, 2}}, "both"},
      {with({.temperature = NAN}), "temperature"},
      {with({.temperature = 1e300}), "temperature"},
      {with({.top_p = 0}), "top_p must be above 0 and at most 1, but is 0"},
      {with({.min_p = 2}), "min_p"},
      {with({.repetition_penalty = 0}), "repetition_penalty"},
      {with({.top_k = -2}), "top_k"},
      {with({.n = INT64_MAX}), "n must be"},
      {with({.min_tokens = 17}), "min_tokens"},
      {with({.max_tokens = 0}), "max_tokens"},
      {with({.logprobs = 21}), "logprobs"},
      {with({.stop_token_ids = {-1}}), "stop_token_ids"}};
  for (const auto& [request, words] : cases) {
    EXPECT_NE(refusal_of(request).find(words), std::string::npos) << refusal_of(request) << " lacks: " << words;
  }
  EXPECT_EQ(engine_->stats().waiting, 0);
  expect_as_alone({greedy(Tokens(60, 1), 5)});
  EXPECT_EQ(generate(greedy(Tokens(50, 1), {})).tokens.size(), 15U);
}

TEST_P(Engines, TheModelsLengthCapsMaxTokens) {
  start();
  EXPECT_EQ(generate(greedy(Tokens(90, 1), INT64_MAX)).tokens.size(), 10U);
  EXPECT_EQ(generate(greedy(Tokens(99, 1), {})).tokens.size(), 1U);
  EXPECT_EQ(engine_->stats().page_limit * kPageBytes, 1 << 19);
}

TEST_P(Engines, InvalidScoresFailOnlyTheirSample) {
  start();
  Samples samples = finish(engine_->add({greedy({kNanToken}), greedy({1})}), 2);
  EXPECT_EQ((samples[{0, 0}].finish), Finish::kFailed);
  EXPECT_NE((samples[{0, 0}].error.find("not finite")), std::string::npos);
  EXPECT_TRUE((samples[{1, 0}]) == alone(greedy({1}), 0));
}

TEST_P(Engines, InvalidScoresDoNotSpreadThroughASharedPrefix) {
  Tokens prompt(40, 1);
  const Request good{.tokens = prompt, .params = {.repetition_penalty = 2, .n = 2, .seed = 1, .ignore_eos = true}};
  prompt[35] = kNanToken;
  for (const int64_t sequences : {1, 2, 8}) {
    start({.max_sequences = sequences});
    Samples samples = finish(engine_->add({greedy(prompt), good}), 3);
    EXPECT_EQ((samples[{0, 0}].finish), Finish::kFailed);
    for (const int32_t index : {0, 1}) EXPECT_TRUE((samples[{1, index}]) == alone(good, index));

    // The cache recovers: the second of these computes only what follows the prefix.
    expect_as_alone({good});
    const int64_t before = engine_->stats().computed_tokens;
    expect_as_alone({greedy(good.tokens, 1)});
    EXPECT_EQ(engine_->stats().computed_tokens - before, 8);
    EXPECT_EQ(engine_->stats().pages_in_use, 0);
  }
}

TEST_P(Engines, AFailedStepFailsItsSamplesAndSharesNoPage) {
  start({.max_sequences = 1});
  Tokens prompt(40, 1);
  prompt[20] = kFailingToken;
  const Request later = greedy(Tokens(20, 1));
  Samples samples = finish(engine_->add({greedy(prompt), greedy(prompt), later}), 3);
  for (const RequestId id : {0, 1}) {
    EXPECT_TRUE((samples[{id, 0}]) == (Sample{{}, Finish::kFailed, "the kernel has failed"}));
  }
  EXPECT_TRUE((samples[{2, 0}]) == alone(later, 0));
  EXPECT_EQ(engine_->stats().prefix_hit_tokens, 0);
}

TEST_P(Engines, ALackOfMemoryPreemptsAndShrinksStepsBeforeItFails) {
  start();
  memory_->largest_arena = 7 * kPageBytes;
  memory_->largest_buffer = 128 << 10;  // for steps of 16 tokens
  expect_as_alone(random_requests(1, 20));
  EXPECT_GT(engine_->stats().preemptions, 0);

  start();
  memory_->largest_arena = 2 * kPageBytes;
  const Sample cut = generate(greedy(Tokens(30, 1)));
  EXPECT_EQ(cut.tokens, alone(greedy(Tokens(30, 1), 3), 0).tokens);
  EXPECT_EQ(cut.error, "the KV cache cannot grow beyond 512 bytes: no room to grow");

  start();
  memory_->largest_buffer = 8 << 10;
  EXPECT_EQ(generate(greedy({1, 2, 3})).error, "no room for a buffer");
  memory_->largest_buffer = memory_->largest_arena = SIZE_MAX;
  expect_as_alone(random_requests(2, 5));
}

TEST_P(Engines, MemoryStaysFlatOverManyRequests) {
  start({.max_sequences = 4});
  const auto serve = [&](int32_t count) {
    std::vector<Request> requests(count, greedy(Tokens(17, 1), 2));
    for (int32_t index = 0; index < count; ++index) requests[index].tokens[index % 16] = index % 37;
    finish(engine_->add(requests), count);
  };
  serve(20);
  const int64_t allocations = memory_->allocations;
  serve(500);
  EXPECT_EQ(engine_->stats().pages_allocated, 8);
  EXPECT_EQ(memory_->allocations, allocations);
}

#ifndef _WIN32
TEST_P(Engines, AChildForkedDuringAStepStartsAfresh) {
  std::vector<RequestId> ids;
  pid_t child = -1;
  memory_->on_allocate = [&] {
    if (child != -1) return;
    child = fork();
    if (child == 0) {
      EXPECT_THROW(engine_->next(ids, {}), Error);
      engine_->abort(ids[0]);
      expect_as_alone({greedy({4, 5})});
      _exit(HasFailure() ? 1 : 0);
    }
  };
  start();
  ids = engine_->add({greedy({1})});
  EXPECT_TRUE(finish(ids, 1).begin()->second == alone(greedy({1}), 0));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}
#endif

}  // namespace
}  // namespace opsmith::engine
