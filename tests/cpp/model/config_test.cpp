#include "model/config.hpp"

#include <cmath>

#include "samples.hpp"

namespace opsmith::model {
namespace {

Config config_of(const std::string& model_type, const std::string& keys = "") {
  return parse_config(R"({"model_type": ")" + model_type + "\"" + (keys.empty() ? "" : ", ") + keys + "}");
}

std::vector<int64_t> windows_of(const std::string& model_type, const std::string& keys) {
  std::vector<int64_t> windows;
  for (const LayerConfig& layer : config_of(model_type, R"("num_hidden_layers": 2, )" + keys).layers) {
    windows.push_back(layer.window);
  }
  return windows;
}

TEST(Config, TellsAnAbsentKeyFromANullOne) {
  EXPECT_EQ(config_of("mistral").key_heads, 8);
  EXPECT_EQ(config_of("mistral", R"("num_key_value_heads": null)").key_heads, 32);
  EXPECT_EQ(config_of("mistral").layers[0].window, 4096);
  EXPECT_EQ(config_of("mistral", R"("sliding_window": null)").layers[0].window, 0);
  EXPECT_EQ(config_of("qwen3", R"("hidden_size": 64)").head_size, 128);
  EXPECT_EQ(config_of("gpt2", R"("n_inner": null)").layers[0].mlp_width, 3072);
  EXPECT_EQ(config_of("mixtral", R"("moe_intermediate_size": 8)").experts.width, 14336);
}

TEST(Config, ReadsWindowsAsEitherVersionWritesThem) {
  using Sizes = std::vector<int64_t>;
  const std::string on = R"("use_sliding_window": true, "sliding_window": 7, )";
  const std::string types = R"("layer_types": ["sliding_attention", "full_attention"])";
  EXPECT_EQ(windows_of("qwen2", on + R"("max_window_layers": 1)"), (Sizes{0, 7}));
  EXPECT_EQ(windows_of("qwen2", R"("sliding_window": 7, "max_window_layers": 0)"), (Sizes{0, 0}));
  EXPECT_EQ(windows_of("qwen3", on + types), (Sizes{7, 0}));
  EXPECT_EQ(windows_of("mistral", on + types), (Sizes{7, 0}));
  EXPECT_EQ(windows_of("llama", R"("sliding_window": 2048)"), (Sizes{0, 0}));
}

TEST(Config, TakesWhatPythonAndEditorsWrite) {
  const Config config = parse_config(
      "\xef\xbb\xbf{\"model_type\": \"llama\",\r\n \"limits\": [NaN, Infinity, -Infinity], \"NaN \\\" NaN\": 1,"
      R"( "max_position_embeddings": 64.0, "dtype": null, "torch_dtype": "bfloat16", "eos_token_id": [-1, 5.0, 1e99],
          "architectures": ["LLaMAForCausalLM"], "rope_interleaved": false, "partial_rotary_factor": 1.0})");
  EXPECT_EQ(config.max_length, 64);
  EXPECT_EQ(config.dtype, Type::kBfloat16);
  EXPECT_EQ(config.eos_tokens, std::vector<int32_t>{5});
}

TEST(Config, PrefersTheGenerationConfigsEosTokens) {
  const Tree tree;
  tree.write("config.json", R"({"model_type": "llama"})");
  tree.write("generation_config.json", R"({"temperature": 0.5})");
  EXPECT_EQ(read_config(tree / "").eos_tokens, std::vector<int32_t>{2});
  tree.write("generation_config.json", R"({"eos_token_id": [7, 8]})");
  EXPECT_EQ(read_config(tree / "").eos_tokens, (std::vector<int32_t>{7, 8}));
  tree.write("generation_config.json", R"({"eos_token_id": "</s>"})");
  EXPECT_TRUE(fails_saying("generation_config.json: \"eos_token_id\"", [&] { read_config(tree / ""); }));
}

TEST(Config, StretchesTheLengthByTheScaling) {
  const auto length_with = [](const std::string& scaling) {
    return config_of("llama", R"("max_position_embeddings": 100, "rope_scaling": {"factor": 4, )" + scaling + "}")
        .max_length;
  };
  EXPECT_EQ(length_with(R"("type": "linear")"), 400);
  EXPECT_EQ(length_with(R"("type": "dynamic")"), 400);
  EXPECT_EQ(length_with(R"("type": "yarn", "original_max_position_embeddings": 50)"), 200);
  EXPECT_EQ(length_with(R"("type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4)"), 100);
}

TEST(Config, RefusesByNameWhatItCannotCompute) {
  EXPECT_TRUE(fails_saying("\"model_type\" is \"gemma\", but the families", [] { config_of("gemma"); }));
  EXPECT_TRUE(fails_saying("\"model_type\" is missing", [] { parse_config("{}"); }));
  EXPECT_TRUE(fails_saying("keep only \"n_embd\"", [] { config_of("gpt2", R"("hidden_size": 8)"); }));
  const Json faults = Json::parse(R"({
    "architectures": ["LlamaForSequenceClassification"], "auto_map": {"AutoModelForCausalLM": "own.Model"},
    "quantization_config": "awq", "is_causal": false, "partial_rotary_factor": 0.5,
    "rope_interleaved": true, "final_logit_softcapping": 30, "hidden_act": "relu2", "sliding_window": 16,
    "layer_types": ["full_attention"], "num_key_value_heads": 5, "num_hidden_layers": 1000000000, "vocab_size": -1,
    "hidden_size": 64.5, "rms_norm_eps": "1e-5", "rope_theta": 0, "rope_scaling": "yarn", "mlp_bias": "false",
    "torch_dtype": "float8_e4m3fn"})");
  for (const auto& fault : faults.items()) {
    const std::string key = Json(fault.key()).dump();
    EXPECT_TRUE(fails_saying(key + " is ", [&] { config_of("llama", key + ": " + fault.value().dump()); }));
  }
  const std::vector<std::pair<std::string, std::string>> scalings = {
      {R"("rope_type": "proportional")", "rope_parameters.rope_type"},
      {R"("mrope_section": [16, 24, 24])", "rope_parameters.mrope_section"},
      {R"("rope_type": "linear", "factor": NaN)", "rope_parameters.factor"},
      {R"("rope_type": "longrope", "short_factor": [1], "long_factor": [1])", "list of 64 numbers"},
      {R"("rope_theta": 1e-300)", "not finite"}};
  for (const auto& each : scalings) {
    EXPECT_TRUE(fails_saying(each.second, [&] { config_of("llama", R"("rope_parameters": {)" + each.first + "}"); }));
  }
}

TEST(Config, RefusesByNameWhatAFamilyCannotMean) {
  const Json faults = Json::parse(R"([
    ["mixtral", "num_local_experts", {"num_local_experts": 1025}],
    ["mixtral", "num_experts_per_tok", {"num_experts_per_tok": 9}],
    ["qwen3_moe", "num_experts_per_tok", {"num_experts_per_tok": 33}],
    ["qwen3_moe", "num_experts", {"num_experts": 8, "num_local_experts": 9}],
    ["qwen3_moe", "decoder_sparse_step", {"decoder_sparse_step": 0}],
    ["qwen3_moe", "mlp_only_layers", {"mlp_only_layers": ["0"]}],
    ["qwen3_moe", "residual_multiplier", {"residual_multiplier": 0.5}],
    ["qwen2_moe", "layer_types", {"use_sliding_window": true}],
    ["gemma3_text", "attn_logit_softcapping", {"attn_logit_softcapping": 50}],
    ["gemma3_text", "use_bidirectional_attention", {"use_bidirectional_attention": true}],
    ["gemma3_text", "sliding_window", {"sliding_window": null}],
    ["gemma3_text", "rope_parameters.rope_theta", {"rope_parameters": {"rope_theta": 9}}],
    ["gemma3_text", "rope_scaling", {"rope_scaling": {"factor": 2}, "rope_parameters": {"full_attention": {}}}],
    ["gemma3", "architectures", {"architectures": ["Gemma3ForSequenceClassification"]}],
    ["gemma3", "text_config.model_type", {"text_config": {"model_type": "llama"}}],
    ["gemma3", "text_config.partial_rotary_factor", {"text_config": {"partial_rotary_factor": 0.5}}],
    ["gemma3", "text_config.final_logit_softcapping", {"text_config": {"final_logit_softcapping": 30}}],
    ["phi3", "auto_map", {"auto_map": {"AutoModelForCausalLM": "own_modeling_phi3.Phi3ForCausalLM"}}],
    ["phi3", "partial_rotary_factor", {"partial_rotary_factor": 0.02}],
    ["phi3", "rope_parameters.partial_rotary_factor", {"rope_parameters": {"partial_rotary_factor": 1.5}}],
    ["phi3", "rope_scaling.long_mscale", {"rope_scaling": {"long_mscale": 1.2}}],
    ["granite", "logits_scaling", {"logits_scaling": 0}],
    ["granite", "embedding_multiplier", {"embedding_multiplier": 1e39}],
    ["granite", "attention_multiplier", {"attention_multiplier": null}]])");
  for (const Json& fault : faults) {
    Json config = fault[2];
    config["model_type"] = fault[0];
    EXPECT_TRUE(fails_saying(fault[1].dump() + " is ", [&] { parse_config(config.dump()); }));
  }
}

TEST(Config, TakesPhi3AsItIsPublished) {
  const Config config = config_of("phi3", R"("hidden_size": 256, "partial_rotary_factor": 0.5,
    "auto_map": {"AutoModelForCausalLM": "microsoft/Phi-4-mini-instruct--modeling_phi3.Phi3ForCausalLM"},
    "max_position_embeddings": 131072, "rope_scaling": {"type": "su", "short_factor": [1, 1], "long_factor": [2, 4]})");
  EXPECT_EQ(config.rope->frequencies(4096), (std::vector{1.0F, 0.01F}));
  EXPECT_EQ(config.rope->frequencies(4097), (std::vector{0.5F, 0.0025F}));
}

// tests/data/write_checkpoints.py recorded them from transformers.
TEST(Config, HasTheFrequenciesOfTransformers) {
  const Json cases = Json::parse(read_file(path_from_utf8(TEST_DATA) / "rope.json"));
  ASSERT_FALSE(cases.empty());
  for (const Json& each : cases) {
    SCOPED_TRACE(each["config"].dump());
    const Rope rope = *parse_config(each["config"].dump()).rope;
    EXPECT_DOUBLE_EQ(rope.amplitude(), each["amplitude"].get<double>());
    for (const auto& [length, expected] : each["frequencies"].items()) {
      const std::vector<float> frequencies = rope.frequencies(std::stoi(length));
      ASSERT_EQ(frequencies.size(), expected.size());
      for (size_t pair = 0; pair < expected.size(); ++pair) {
        EXPECT_FLOAT_EQ(frequencies[pair], expected[pair].get<float>()) << "at length " << length;
      }
    }
  }
}

TEST(ConfigFuzz, AcceptsOnlyWhatIsInRange) {
  const Json originals = Json::parse(R"([
    {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 2, "n_inner": 4, "scale_attn_weights": true,
     "activation_function": "gelu", "architectures": ["GPT2Model"], "auto_map": {"a": "b"}, "dtype": "float16"},
    {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 4, "use_sliding_window": true, "sliding_window": 3,
     "layer_types": ["full_attention", "sliding_attention"], "eos_token_id": [1, 2], "vocab_size": 9,
     "rope_parameters": {"rope_type": "longrope", "rope_theta": 9, "short_factor": [1, 2], "long_factor": [3, 4]}},
    {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 9,
     "max_position_embeddings": 64, "rms_norm_eps": 0.1, "max_window_layers": 1, "rope_parameters": null,
     "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "beta_fast": 8, "mscale": 1,
                      "mscale_all_dim": 2, "truncate": false, "low_freq_factor": 1, "high_freq_factor": 4}},
    {"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": 3, "num_experts_per_tok": 2,
     "intermediate_size": 4, "sliding_window": null},
    {"model_type": "qwen2_moe", "num_hidden_layers": 4, "num_experts": 3, "num_experts_per_tok": 2,
     "decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": true, "moe_intermediate_size": 4,
     "shared_expert_intermediate_size": 8, "use_sliding_window": false},
    {"model_type": "gemma3", "eos_token_id": [1, 2], "tie_word_embeddings": true, "text_config": {
      "model_type": "gemma3_text", "num_hidden_layers": 2, "head_dim": 4, "sliding_window_pattern": 2,
      "query_pre_attn_scalar": 4, "rope_local_base_freq": 9, "rope_scaling": {"rope_type": "linear", "factor": 8}}},
    {"model_type": "gemma3_text", "num_hidden_layers": 2, "final_logit_softcapping": 30, "rope_parameters": {
      "full_attention": {"rope_type": "linear", "factor": 8}, "sliding_attention": {"rope_theta": 9}}},
    {"model_type": "phi3", "head_dim": 8, "partial_rotary_factor": 0.5, "num_hidden_layers": 1,
     "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
     "rope_scaling": {"type": "su", "short_factor": [1, 2], "long_factor": [3, 4]}},
    {"model_type": "granite", "num_hidden_layers": 1, "attention_multiplier": 0.1, "embedding_multiplier": 12,
     "residual_multiplier": 0.2, "logits_scaling": 8}])");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a run must repeat
  int accepted = 0;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    const std::string text = mutated(originals[round % originals.size()], random);
    try {
      const Config config = parse_config(text);
      ASSERT_GE(std::min({config.width, config.head_size, config.max_length}), 1) << text;
      ASSERT_EQ(config.heads % config.key_heads, 0) << text;
      for (const int32_t token : config.eos_tokens) ASSERT_TRUE(token >= 0 && token < config.vocabulary) << text;
      const auto [experts, top_k, width, normalizes] = config.experts;
      for (const LayerConfig& layer : config.layers) {
        ASSERT_TRUE(layer.has_experts ? top_k >= 1 && top_k <= experts && width >= 1 : layer.mlp_width >= 1) << text;
        ASSERT_TRUE(std::isnormal(static_cast<float>(layer.scale))) << text;
      }
      const auto [table, embeddings, residual, logits] = config.multipliers;
      for (const double factor : {table, embeddings, residual, logits, config.logit_cap.value_or(1)}) {
        ASSERT_TRUE(std::isnormal(static_cast<float>(factor))) << text;
      }
      if (config.rope) {
        const std::vector<float> frequencies = config.rope->frequencies(config.max_length / 2 + 1);
        ASSERT_EQ(std::ssize(frequencies), config.rope->pairs()) << text;
        ASSERT_TRUE(!frequencies.empty() && 2 * config.rope->pairs() <= config.head_size) << text;
        ASSERT_TRUE(config.family->partial_rope || 2 * config.rope->pairs() == config.head_size) << text;
        for (const float frequency : frequencies) ASSERT_TRUE(std::isfinite(frequency)) << text;
      }
      ++accepted;
    } catch (const Error& error) {
      ASSERT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(accepted, fuzz_rounds() / 10);
}

}  // namespace
}  // namespace opsmith::model
