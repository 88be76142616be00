// The engine on the real op, against a model in double. tests/cpp/engine has the rest of its tests.
#include "engine/engine.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "inference_reference.hpp"
#include "runtime/device.hpp"

namespace opsmith::kernels {
namespace {

// One block with a sliding window, and learned positions.
class TinyModel {
 public:
  static constexpr int64_t kWidth = 8;
  static constexpr int64_t kVocabulary = 23;
  static constexpr int64_t kMaxLength = 64;
  static constexpr int64_t kWindow = 24;
  static constexpr Attending kShape{2, 2, 4, 0.5, kWindow};

  engine::Model bind(BundledOp& op) const {
    const OpsmithValue norm = op.call("layer_norm", norm_.weight, norm_.bias, kEpsilon);
    const auto matrix = [&](const Affine& layer) { return op.call("matrix", layer.weight, layer.bias); };
    const List qkv = {matrix(query_), matrix(key_), matrix(value_)};
    const List attentions = {op.call("attention_of", norm, qkv, matrix(value_), List{}, 2, 2, kShape.scale, kWindow)};
    const List mlps = {op.call("mlp_of", norm, List{matrix(key_)}, matrix(query_), "relu")};
    const List tables = {op.call("matrix", head_.weight, nullptr), op.call("matrix", positions_, nullptr)};
    const List arguments = {op.call("stack", attentions, mlps, norm), argument(tables), argument(List{}),
                            matrix(head_)};
    runtime::Result handle = op.library()->call(*op.library()->find("language_model"), {}, arguments);
    return {.op = op.library(),
            .handle = std::make_shared<runtime::OwnedHandle>(std::get<runtime::OwnedHandle>(std::move(handle))),
            .layers = 1,
            .key_heads = 2,
            .head_size = 4,
            .width = kWidth,
            .vocabulary = kVocabulary,
            .embeddings = kVocabulary,
            .window = kWindow,
            .max_length = kMaxLength};
  }

  Values embed(const std::vector<int32_t>& tokens) const {
    const Values table = head_.weight.values();
    Values x;
    for (const int32_t token : tokens) x.insert(x.end(), &table[token * kWidth], &table[token * kWidth] + kWidth);
    return x;
  }

  // [tokens, vocabulary]
  Values logits(const std::vector<int32_t>& tokens) const {
    const Values x = plus(embed(tokens), positions_.values());
    const Values normed = norm_.normalize(x);
    const Values cache = as_cache(kShape, key_.times(normed), value_.times(normed));
    const Values middle = plus(x, value_.times(attend(kShape, query_.times(normed), cache)));
    Values inner = key_.times(norm_.normalize(middle));
    for (double& value : inner) value = std::max(value, 0.0);
    return head_.times(norm_.normalize(plus(middle, query_.times(inner))));
  }

 private:
  Affine norm_{Type::kFloat32, {kWidth}, 1, 2};
  Affine query_{Type::kFloat32, {kWidth, kWidth}, 2, 0.5};
  Affine key_{Type::kFloat32, {kWidth, kWidth}, 3, 0.5};
  Affine value_{Type::kFloat32, {kWidth, kWidth}, 4, 0.5};
  Affine head_{Type::kFloat32, {kVocabulary, kWidth}, 5, 0.5};
  Array positions_ = Array::random(Type::kFloat32, {kMaxLength, kWidth}, 6);
};

using Generated = std::map<std::pair<engine::RequestId, int32_t>, std::vector<engine::Output>>;

Generated generate_all(engine::Engine& engine, const std::vector<engine::Request>& requests, int32_t isa) {
  const std::vector<engine::RequestId> ids = engine.add(requests);
  Generated generated;
  while (true) {
    for (const engine::Output& output : engine.next(ids, {.isa = isa})) {
      if (output.finish == engine::Finish::kAborted) return generated;
      EXPECT_EQ(output.error, "");
      generated[{output.request, output.sample}].push_back(output);
    }
  }
}

void check_sample(const TinyModel& model, std::vector<int32_t> tokens, const engine::SamplingParams& params,
                  const std::vector<engine::Output>& outputs) {
  ASSERT_EQ(std::ssize(outputs), params.max_tokens);
  int64_t row = std::ssize(tokens) - 1;
  for (const engine::Output& output : outputs) tokens.push_back(output.token.value());
  const Values logits = model.logits(tokens);
  for (const engine::Output& output : outputs) {
    const auto first = logits.begin() + row++ * TinyModel::kVocabulary;
    Values scores(first, first + TinyModel::kVocabulary);
    double sum = 0;
    for (const double score : scores) sum += std::exp(score);
    ASSERT_EQ(std::ssize(output.logprobs), params.logprobs.value_or(-1) + 1);
    for (const engine::Logprob& entry : output.logprobs) {
      const double score = scores[entry.token];
      EXPECT_NEAR(entry.logprob, score - std::log(sum), 1e-4);
      EXPECT_EQ(entry.rank, std::ranges::count_if(scores, [&](double other) { return other >= score; }));
    }
    if (params.temperature > 0) continue;
    for (int32_t token = 0; token < TinyModel::kVocabulary; ++token) {
      if (std::count(tokens.begin(), tokens.begin() + row, token) == 0) continue;
      scores[token] *= scores[token] > 0 ? 1 / params.repetition_penalty : params.repetition_penalty;
    }
    EXPECT_EQ(output.token, std::ranges::max_element(scores) - scores.begin());
  }
}

TEST_P(Kernels, TheEngineGivesTheModelsTokensHoweverItSchedulesThem) {
  BundledOp op("transformer_inference", GetParam());
  const TinyModel model;
  std::vector<std::vector<int32_t>> prompts = {{1}, {2, 3}, {4, 5, 6}, {}, {}, {7, 8, 9}};
  for (int32_t index = 0; index < 20; ++index) prompts[3].push_back(index);
  prompts[4] = prompts[3];
  std::vector<engine::Request> requests = {
      {.tokens = prompts[0], .params = {.temperature = 0, .max_tokens = 40}},
      {.tokens = prompts[1], .params = {.temperature = 0, .repetition_penalty = 3, .max_tokens = 40, .logprobs = 3}},
      {.tokens = prompts[2], .params = {.top_p = 0.9, .top_k = 9, .max_tokens = 30, .logprobs = 0, .seed = 1}},
      {.tokens = prompts[3], .params = {.n = 2, .max_tokens = 9, .logprobs = 1, .seed = 2}},
      {.tokens = prompts[4], .params = {.temperature = 0, .logprobs = 0}},
      {.params = {.temperature = 0, .logprobs = 0}}};
  for (const double value : model.embed(prompts[5])) requests[5].embeddings.push_back(static_cast<float>(value));

  const auto memory = runtime::system_allocator(runtime::kCpu);
  const runtime::Stream stream(runtime::kCpu);
  engine::Engine roomy(model.bind(op), memory, stream, {});
  const int64_t five_pages = 5 * roomy.stats().page_bytes;
  engine::Engine cramped(model.bind(op), memory, stream,
                         {.kv_cache_bytes = five_pages, .max_step_tokens = 7, .runs_ahead = true});
  const Generated together = generate_all(roomy, requests, GetParam());
  const Generated apart = generate_all(cramped, requests, GetParam());
  EXPECT_GT(cramped.stats().preemptions, 0);
  EXPECT_GT(roomy.stats().prefix_hit_tokens, 0);

  ASSERT_EQ(together.size(), 7U);
  for (const auto& [sample, outputs] : together) {
    SCOPED_TRACE(sample.first);
    check_sample(model, prompts[sample.first], requests[sample.first].params, outputs);
    check_sample(model, prompts[sample.first], requests[sample.first].params, apart.at(sample));
    EXPECT_TRUE(std::ranges::equal(outputs, apart.at(sample), {}, &engine::Output::token, &engine::Output::token));
  }
}

}  // namespace
}  // namespace opsmith::kernels
