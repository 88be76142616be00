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
    if (settings["model_type"] == family.model_type) return family;
    known.push_back(family.model_type);
  }
  settings.refuse("model_type", "the families that opsmith runs are " + join(known, ", "));
}

void require_implemented(const Settings& settings, const Family& family) {
  if (settings.has("quantization")) settings.refuse("quantization", "opsmith does not read MLX's quantized layout");
  const nlohmann::json neutral_values = nlohmann::json::parse(kUnimplemented);
  for (const auto& [key, neutral] : neutral_values.items()) {
    if (settings.has(key) && settings[key] != neutral) settings.refuse(key, "opsmith does not implement that");
  }

  // The base alone is whole if its head is tied. The first Llama checkpoints spell the prefix LLaMA.
  const std::string generator = family.class_prefix + family.generator;
  const auto is_stock = [&](const nlohmann::json& value) {
    const std::string name = value.is_string() ? lower_case(value.get<std::string>()) : "";
    return name == lower_case(generator) || name == lower_case(family.class_prefix + "Model");
  };
  const nlohmann::json& classes = settings["architectures"];
  if (!classes.empty() && std::none_of(classes.begin(), classes.end(), is_stock)) {
    settings.refuse("architectures", "of this family opsmith runs " + generator);
  }
  if (settings["auto_map"].contains("AutoModelForCausalLM")) {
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

bool slides(const Settings& settings, const Family& family, int64_t layer, int64_t window) {
  if (!settings.has("layer_types")) {
    return family.windows != Windows::kFromLayer || (window != 0 && layer >= settings.count("max_window_layers", {}, 0));
  }
  const nlohmann::json& type = settings["layer_types"][static_cast<size_t>(layer)];
  if (type == "full_attention") return false;
  if (type != "sliding_attention") settings.refuse("layer_types", "opsmith does not implement " + shown(type));
  if (window == 0) settings.refuse("layer_types", "no sliding window is in use");
  return true;
}

std::vector<LayerConfig> layers_in(const Settings& settings, const Config& config) {
  const Family& family = *config.family;
  const int64_t count = settings.count(own_key(family, "num_hidden_layers"), {}, 1, kMaxLayers);
  const nlohmann::json& types = settings["layer_types"];
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != count)) {
    settings.refuse("layer_types", "must list " + std::to_string(count) + " layers");
  }
  const int64_t window = window_in(settings, config);
  const double scale = is_on(settings, family.scales_by_head_size) ? 1 / std::sqrt(config.head_size) : 1;
  const bool scales_by_layer = is_on(settings, family.scales_by_layer);
  std::vector<LayerConfig> layers;
  layers.reserve(static_cast<size_t>(count));
  for (int64_t layer = 0; layer < count; ++layer) {
    layers.push_back({.scale = scales_by_layer ? scale / static_cast<double>(layer + 1) : scale,
                      .window = slides(settings, family, layer, window) ? window : 0});
  }
  return layers;
}

void read_sizes(const Settings& settings, Config& config) {
  const auto key = [&](const char* name) { return own_key(*config.family, name); };
  config.vocabulary = settings.count(key("vocab_size"));
  config.width = settings.count(key("hidden_size"));
  config.mlp_width = settings.count(key("intermediate_size"), 4 * config.width);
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

}  // namespace

Config parse_config(std::string_view bytes) {
  Settings settings = Settings::parse(bytes);
  const Family& family = family_of(settings);
  require_implemented(settings, family);
  assume_defaults(settings, family);

  Config config;
  config.family = &family;
  read_sizes(settings, config);
  if (family.position_table.empty()) {
    ScaledRope scaled = read_rope(settings, config.head_size, config.max_length);
    config.rope = std::move(scaled.rope);
    config.max_length = scaled.max_length;
  }
  config.layers = layers_in(settings, config);
  config.activation = activation_in(settings, own_key(family, "hidden_act"));
  config.epsilon = settings.number(own_key(family, "rms_norm_eps"));
  config.qkv_bias = is_on(settings, family.qkv_bias);
  config.output_bias = is_on(settings, family.output_bias);
  config.mlp_bias = is_on(settings, family.mlp_bias);
  config.ties_head = settings.flag("tie_word_embeddings", false);
  config.dtype = dtype_in(settings);
  config.eos_tokens = eos_tokens_in(settings, config.vocabulary);
  if (settings["bos_token_id"].is_number_integer()) config.bos_token = settings["bos_token_id"].get<int64_t>();
  // The second is what early versions of compressed-tensors wrote.
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (settings.has(key) && !config.schemes) config.schemes = read_schemes(settings.object(key));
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
