// The public engine, through libopsmith alone.
#include "opsmith/engine.hpp"

#include <array>
#include <future>

#include "fails.hpp"

namespace opsmith::host {
namespace {

// tests/data/write_checkpoints.py prints these, from transformers.
struct Known {
  Tokens prompt;
  Tokens greedy;
};

std::array<Known, 2> known_texts() {
  return {{{{3, 1, 4}, {18, 9, 11, 17, 26, 18, 27, 9}}, {{15, 9}, {26, 26, 17, 18, 9, 26, 9, 26}}}};
}

SamplingParams greedy(int64_t max_tokens = 8) {
  SamplingParams params;
  params.temperature = 0;
  params.max_tokens = max_tokens;
  return params;
}

TEST(HostEngine, GivesTheTokensOfTransformersInABatchAndFromThreads) {
  const Engine engine(TINY_LLAMA);
  const std::array<Known, 2> known = known_texts();
  auto beside = std::async(std::launch::async, [&] { return engine.generate(known[1].prompt, greedy()); });
  const auto results = engine.generate_batch({{known[0].prompt, greedy()}, {known[1].prompt, greedy()}});
  for (size_t index = 0; index < known.size(); ++index) {
    EXPECT_EQ(results.at(index).at(0).tokens, known[index].greedy);
    EXPECT_EQ(results.at(index).at(0).finish, Finish::kLength);
  }
  EXPECT_EQ(beside.get().at(0).tokens, known[1].greedy);
  EXPECT_TRUE(engine.generate_batch({}).empty());
}

TEST(HostEngine, PassesTheSamplingSettingsOn) {
  const Engine engine(TINY_LLAMA);
  SamplingParams params = greedy();
  params.stop_token_ids = {11};
  params.logprobs = 2;
  const Completion stopped = engine.generate(known_texts()[0].prompt, params).at(0);
  EXPECT_EQ(stopped.tokens, (Tokens{18, 9, 11}));
  EXPECT_EQ(stopped.finish, Finish::kStop);
  ASSERT_EQ(stopped.logprobs.at(2).size(), 3);
  EXPECT_EQ(stopped.logprobs[2][0].token, 11);
  EXPECT_GT(stopped.logprobs[2][1].logprob, stopped.logprobs[2][2].logprob);

  params = {};
  params.temperature = 10;
  params.n = 2;
  params.seed = 7;
  const std::vector<Completion> samples = engine.generate({1}, params);
  EXPECT_NE(samples.at(0).tokens, samples.at(1).tokens);
  EXPECT_EQ(engine.generate({1}, params).at(1).tokens, samples.at(1).tokens);
}

TEST(HostEngine, EndsAStreamWhenTheReceiverDoes) {
  const Engine engine(TINY_LLAMA);
  const Known known = known_texts()[0];
  Tokens received;
  engine.stream(known.prompt, greedy(1000), [&](const Output& output) {
    received.push_back(output.token);
    return received.size() < 2;
  });
  EXPECT_EQ(received, (Tokens{18, 9}));
  const auto fail = [](const Output& /*output*/) { throw std::domain_error("the receiver's own"); };
  EXPECT_THROW(engine.stream(known.prompt, greedy(1000), fail), std::domain_error);
  EXPECT_EQ(engine.generate(known.prompt, greedy()).at(0).tokens, known.greedy);
}

TEST(HostEngine, RefusesBadOptionsAndPrompts) {
  EngineOptions options;
  options.max_model_len = 5;
  const Engine engine(TINY_LLAMA, options);
  EXPECT_EQ(engine.generate(known_texts()[0].prompt, greedy()).at(0).tokens, (Tokens{18, 9}));
  EXPECT_TRUE(refuses("32", [&] { engine.generate({32}); }));
  EXPECT_TRUE(refuses("empty", [&] { engine.generate({}); }));

  const auto open = [&] { Engine(TINY_LLAMA, options); };
  options.max_model_len = 2049;
  EXPECT_TRUE(refuses("limit, 2048", open));
  options.weights = "int3";
  EXPECT_TRUE(refuses("weights must be", open));
  options.weights = "float16";
  options.dtype = Type::kBfloat16;
  EXPECT_TRUE(refuses("does not suit dtype bfloat16", open));
  options.dtype = Type::kInt8;
  EXPECT_TRUE(refuses("dtype must be", open));
}

}  // namespace
}  // namespace opsmith::host
