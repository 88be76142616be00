#include "model/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "model/cast.hpp"
#include "model/messages.hpp"
#include "model/rope_scaling.hpp"
#include "model/settings.hpp"
#include "os/files.hpp"

namespace opsmith::model {
namespace {

constexpr size_t kMaxConfigBytes = size_t{1} << 20;
constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxHeadSize = 4096;
// The op's limits.
constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxTopK = 32;

// Keys that change the arithmetic, in transformers or in another runtime, each with the value that changes nothing.
// Null is always harmless.
constexpr const char* kUnimplemented = R"({
  "add_cross_attention": false, "is_encoder_decoder": false, "is_causal": true, "use_bidirectional_attention": false,
  "pruned_heads": {}, "per_layer_config": {}, "transformers_weights": null,
  "partial_rotary_factor": 1, "rotary_pct": 1, "rope_interleaved": false, "rope_traditional": false,
  "use_mrope": false, "no_rope_layers": null, "alibi": false,
  "attention_chunk_size": null, "dual_chunk_attention_config": null, "clip_qkv": null,
  "attn_logit_softcapping": null, "final_logit_softcapping": null, "query_pre_attn_scalar": null,
  "attention_multiplier": null, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
  "logit_scale": 1, "scale_emb": 1, "scale_depth": null, "use_parallel_residual": false
})";

const Family& family_of(const Settings& settings) {
  std::vector<std::string> known;
  for (const Family& family : families()) {
    known.push_back(family.model_type);
    if (settings["model_type"] == known.back()) return family;
    if (family.multimodal && settings["model_type"] == known.emplace_back(family.multimodal->model_type)) return family;
  }
  settings.refuse("model_type", "the families that opsmith runs are " + join(known, ", "));
}

// Of a multimodal model.
Settings text_settings_in(const Settings& whole, const Family& family) {
  Settings text = whole.object_or_empty(family.multimodal->text_config);
  if (text.has("model_type") && text["model_type"] != family.model_type) {
    text.refuse("model_type", "must be " + family.model_type);
  }
  if (text.has(family.logit_cap.key))
    text.refuse(family.logit_cap.key, "transformers ignores it in a multimodal model");
  return text;
}

void require_implemented(const Settings& settings, const Family& family) {
  nlohmann::json neutral_values = nlohmann::json::parse(kUnimplemented);
  for (const Factor& factor : {family.attention_scale, family.table_scale, family.embedding_scale,
                               family.residual_scale, family.logit_scale, family.logit_cap}) {
    neutral_values.erase(factor.key);
  }
  if (family.partial_rope) neutral_values.erase("partial_rotary_factor");
  for (const auto& [key, neutral] : neutral_values.items()) {
    if (settings.has(key) && settings[key] != neutral) settings.refuse(key, "opsmith does not implement that");
  }
}

void require_stock_class(const Settings& settings, const Config& config) {
  const Family& family = *config.family;
  // The base alone is whole if its head is tied. The first Llama checkpoints spell the prefix LLaMA.
  const std::string generator =
      family.class_prefix + (config.is_multimodal ? family.multimodal->generator : family.generator);
  const std::string base = family.class_prefix + (config.is_multimodal ? "Model" : family.stack);
  const auto is_stock = [&](const nlohmann::json& value) {
    const std::string name = value.is_string() ? lower_case(value.get<std::string>()) : "";
    return name == lower_case(generator) || name == lower_case(base);
  };
  const nlohmann::json& classes = settings["architectures"];
  if (!classes.empty() && std::none_of(classes.begin(), classes.end(), is_stock)) {
    settings.refuse("architectures", "of this family opsmith runs " + generator);
  }
  if (!settings["auto_map"].contains("AutoModelForCausalLM")) return;
  // A fine-tuned model puts the original's repository and "--" before it.
  const nlohmann::json& code = settings["auto_map"]["AutoModelForCausalLM"];
  if (family.published_code.empty() || !code.is_string() ||
      !("--" + code.get<std::string>()).ends_with("--" + family.published_code)) {
    settings.refuse("auto_map", "opsmith runs no code from a checkpoint\n  fix: if it is a plain " + generator +
                                    ", remove the key");
  }
}

// The family's own name for a key of Llama's.
std::string own_key(const Family& family, const std::string& key) {
  const auto found = std::ranges::find(family.renamed, key, &std::pair<std::string, std::string>::first);
  return found == family.renamed.end() ? key : found->second;
}

void assume_defaults(Settings& settings, const Family& family) {
  // transformers takes either name.
  if (family.experts && settings.has("num_local_experts")) {
    settings.assume("num_experts", settings.count("num_local_experts", {}, 0, kMaxExperts));
    if (settings["num_experts"] != settings["num_local_experts"]) {
      settings.refuse("num_experts", "\"num_local_experts\" is " + shown(settings["num_local_experts"]));
    }
  }
  const nlohmann::json defaults = nlohmann::json::parse(family.defaults);
  for (const auto& [key, value] : defaults.items()) settings.assume(own_key(family, key), value);
  for (const auto& [key, own] : family.renamed) {
    if (settings.has(key) && settings.has(own) && settings[key] != settings[own]) {
      settings.refuse(key, shown(own) + " is " + shown(settings[own]) + "\n  fix: keep only " + shown(own));
    }
  }
}

std::string activation_in(const Settings& settings, const std::string& key) {
  // transformers' names, and the op's.
  constexpr auto kActivations = std::to_array<std::pair<const char*, const char*>>({
      {"silu", "silu"},
      {"swish", "silu"},
      {"gelu", "gelu"},
      {"gelu_python", "gelu"},
      {"gelu_new", "gelu_tanh"},
      {"gelu_fast", "gelu_tanh"},
      {"gelu_accurate", "gelu_tanh"},
      {"gelu_pytorch_tanh", "gelu_tanh"},
      {"gelu_python_tanh", "gelu_tanh"},
      {"quick_gelu", "quick_gelu"},
      {"relu", "relu"},
      {"linear", "identity"},
  });
  std::vector<std::string> known;
  for (const auto& [theirs, ours] : kActivations) {
    if (settings[key] == theirs) return ours;
    known.emplace_back(theirs);
  }
  settings.refuse(key, "the activations that opsmith has are " + join(known, ", "));
}

std::optional<Type> dtype_in(const Settings& settings) {
  const std::string key = settings.has("dtype") ? "dtype" : "torch_dtype";
  if (!settings.has(key) || settings[key] == "auto") return std::nullopt;
  const std::optional<Type> type = float_type_named(settings.text(key));
  if (!type) settings.refuse(key, "must be float32, float16 or bfloat16");
  return type;
}

// Those outside the vocabulary, as a default or a -1 may be, can never be sampled.
std::vector<int32_t> eos_tokens_in(const Settings& settings, int64_t vocabulary) {
  std::vector<int32_t> tokens;
  // A lone number iterates as a list of one.
  for (const nlohmann::json& token : settings["eos_token_id"]) {
    const double id = token.is_number() ? token.get<double>() : std::nan("");
    if (id != std::floor(id)) settings.refuse("eos_token_id", "must be a token's id or a list of them");
    if (id >= 0 && id < static_cast<double>(vocabulary)) tokens.push_back(static_cast<int32_t>(id));
  }
  return tokens;
}

bool is_on(const Settings& settings, const Switch& choice) {
  return choice.key.empty() ? choice.otherwise : settings.flag(choice.key, choice.otherwise);
}

std::optional<double> factor_in(const Settings& settings, const Factor& factor) {
  if (factor.key.empty() || !settings.has(factor.key)) return std::nullopt;
  const double value = std::pow(settings.positive(factor.key), factor.power);
  if (!std::isnormal(static_cast<float>(value))) settings.refuse(factor.key, "that is beyond the range of float32");
  return value;
}

// transformers fails on a null one.
double required_factor_in(const Settings& settings, const Factor& factor, double otherwise = 1) {
  if (!factor.key.empty() && !settings.has(factor.key)) settings.refuse(factor.key, "must be a number above 0");
  return factor_in(settings, factor).value_or(otherwise);
}

int64_t window_in(const Settings& settings, const Config& config) {
  const Windows windows = config.family->windows;
  if (!is_on(settings, config.family->uses_window)) return 0;
  const int64_t window = settings.count("sliding_window", 0);
  if (windows != Windows::kNone) return window;
  if (window != 0 && window < config.max_length) {
    settings.refuse("sliding_window", "a " + config.family->model_type +
                                          " has none: transformers' cache would keep to it, and its mask would not\n"
                                          "  fix: remove the key");
  }
  return 0;
}

bool slides_by_default(const Settings& settings, const Family& family, int64_t layer, int64_t window) {
  if (family.windows == Windows::kByPattern) {
    return (layer + 1) % settings.count("sliding_window_pattern") != 0 && settings.count("sliding_window") != 0;
  }
  if (window == 0) return false;
  if (family.windows == Windows::kByList) {
    settings.refuse("layer_types", "versions of transformers give the window to different layers of a " +
                                       family.model_type + "\n  fix: list each as sliding_attention or full_attention");
  }
  return family.windows != Windows::kFromLayer || layer >= settings.count("max_window_layers", {}, 0);
}

bool slides(const Settings& settings, const Family& family, int64_t layer, int64_t window) {
  if (!settings.has("layer_types")) return slides_by_default(settings, family, layer, window);
  const nlohmann::json& type = settings["layer_types"][static_cast<size_t>(layer)];
  if (type == "full_attention") return false;
  if (type != "sliding_attention") settings.refuse("layer_types", "opsmith does not implement " + shown(type));
  if (window == 0) settings.refuse("layer_types", "no sliding window is in use");
  return true;
}

ExpertsConfig experts_in(const Settings& settings, const Family& family) {
  if (!family.experts) return {};
  const int64_t count = settings.count("num_experts", {}, family.experts->in_every_layer ? 1 : 0, kMaxExperts);
  if (count == 0) return {};
  return {.count = count,
          .top_k = settings.count("num_experts_per_tok", {}, 1, std::min(count, kMaxTopK)),
          .width = settings.count(family.experts->width_key),
          .normalizes = is_on(settings, family.experts->normalizes)};
}

bool has_experts(const Settings& settings, const Config& config, int64_t layer) {
  if (config.experts.count == 0) return false;
  if (config.family->experts->in_every_layer) return true;
  const nlohmann::json& dense = settings["mlp_only_layers"];
  if (!dense.is_null() && (!dense.is_array() || std::ssize(dense) > kMaxLayers ||
                           !std::all_of(dense.begin(), dense.end(), [](auto& each) { return each.is_number(); }))) {
    settings.refuse("mlp_only_layers", "must be a list of layers' numbers");
  }
  return std::find(dense.begin(), dense.end(), layer) == dense.end() &&
         (layer + 1) % settings.count("decoder_sparse_step", 1) == 0;
}

int64_t mlp_width_in(const Settings& settings, const Config& config, bool beside_experts) {
  if (!beside_experts) return settings.count(own_key(*config.family, "intermediate_size"), 4 * config.width);
  return config.family->experts->shared.empty() ? 0 : settings.count("shared_expert_intermediate_size");
}

std::vector<LayerConfig> layers_in(const Settings& settings, const Config& config) {
  const Family& family = *config.family;
  const int64_t count = settings.count(own_key(family, "num_hidden_layers"), {}, 1, kMaxLayers);
  const nlohmann::json& types = settings["layer_types"];
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != count)) {
    settings.refuse("layer_types", "must list " + std::to_string(count) + " layers");
  }
  const int64_t window = window_in(settings, config);
  const double scale =
      required_factor_in(settings, family.attention_scale,
                         is_on(settings, family.scales_by_head_size) ? 1 / std::sqrt(config.head_size) : 1);
  const bool scales_by_layer = is_on(settings, family.scales_by_layer);
  std::vector<LayerConfig> layers;
  layers.reserve(static_cast<size_t>(count));
  for (int64_t layer = 0; layer < count; ++layer) {
    const bool is_sparse = has_experts(settings, config, layer);
    layers.push_back({.scale = scales_by_layer ? scale / static_cast<double>(layer + 1) : scale,
                      .window = slides(settings, family, layer, window) ? window : 0,
                      .has_experts = is_sparse,
                      .mlp_width = mlp_width_in(settings, config, is_sparse)});
  }
  return layers;
}

void read_sizes(const Settings& settings, Config& config) {
  const auto key = [&](const char* name) { return own_key(*config.family, name); };
  config.vocabulary = settings.count(key("vocab_size"));
  config.width = settings.count(key("hidden_size"));
  config.max_length = settings.count(key("max_position_embeddings"));
  config.heads = settings.count(key("num_attention_heads"));
  config.key_heads = settings.count(key("num_key_value_heads"), config.heads);
  if (config.heads % config.key_heads != 0) {
    settings.refuse(key("num_key_value_heads"), "must divide the " + std::to_string(config.heads) + " heads");
  }
  config.head_size = settings.count(key("head_dim"), config.width / config.heads, 1, kMaxHeadSize);
  if (config.head_size < 1 || config.head_size > kMaxHeadSize) {
    settings.refuse(key("num_attention_heads"), "a head must have from 1 to " + std::to_string(kMaxHeadSize) +
                                                    " of the " + std::to_string(config.width) + " values");
  }
}

void read_arithmetic(const Settings& settings, Config& config) {
  const Family& family = *config.family;
  read_sizes(settings, config);
  if (family.position_table.empty()) {
    Ropes ropes = read_ropes(settings, family, config.head_size, config.max_length);
    config.rope = std::move(ropes.global);
    config.local_rope = std::move(ropes.local);
    config.max_length = ropes.max_length;
  }
  config.experts = experts_in(settings, family);
  config.layers = layers_in(settings, config);
  config.multipliers = {.table = required_factor_in(settings, family.table_scale),
                        .embeddings = required_factor_in(settings, family.embedding_scale),
                        .residual = required_factor_in(settings, family.residual_scale),
                        .logits = required_factor_in(settings, family.logit_scale)};
  config.logit_cap = factor_in(settings, family.logit_cap);
  config.activation = activation_in(settings, own_key(family, "hidden_act"));
  config.epsilon = settings.number(own_key(family, "rms_norm_eps"));
  config.qkv_bias = is_on(settings, family.qkv_bias);
  config.output_bias = is_on(settings, family.output_bias);
  config.mlp_bias = is_on(settings, family.mlp_bias);
}

}  // namespace

Config parse_config(std::string_view bytes) {
  const Settings whole = Settings::parse(bytes);
  const Family& family = family_of(whole);
  Config config;
  config.family = &family;
  config.is_multimodal = whole["model_type"] != family.model_type;
  if (whole.has("quantization")) whole.refuse("quantization", "opsmith does not read MLX's quantized layout");
  require_stock_class(whole, config);

  Settings text = config.is_multimodal ? text_settings_in(whole, family) : whole;
  require_implemented(text, family);
  assume_defaults(text, family);
  read_arithmetic(text, config);

  // What a multimodal model says of these replaces what its text stack says.
  const auto with = [&](const char* key) -> const Settings& { return whole.has(key) ? whole : text; };
  config.ties_head = with("tie_word_embeddings").flag("tie_word_embeddings", false);
  config.dtype = dtype_in(whole) ? dtype_in(whole) : dtype_in(text);
  config.eos_tokens = eos_tokens_in(with("eos_token_id"), config.vocabulary);
  const nlohmann::json& bos_token = with("bos_token_id")["bos_token_id"];
  if (bos_token.is_number_integer()) config.bos_token = bos_token.get<int64_t>();
  // The second is what early versions of compressed-tensors wrote.
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (with(key).has(key) && !config.schemes) config.schemes = read_schemes(with(key).object(key));
  }
  return config;
}

Config read_config(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "config.json";
  const std::string bytes = read_small_file(file, kMaxConfigBytes);
  Config config = naming(file, [&] { return parse_config(bytes); });

  const std::filesystem::path generation_file = folder / "generation_config.json";
  if (!is_file(generation_file)) return config;
  const std::string generation_bytes = read_small_file(generation_file, kMaxConfigBytes);
  naming(generation_file, [&] {
    const Settings generation = Settings::parse(generation_bytes);
    if (generation.has("eos_token_id")) config.eos_tokens = eos_tokens_in(generation, config.vocabulary);
  });
  return config;
}

}  // namespace opsmith::model
