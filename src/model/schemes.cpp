#include "model/schemes.hpp"

#include <algorithm>
#include <cmath>

#include "model/messages.hpp"
#include "model/settings.hpp"

namespace opsmith::model {
namespace {

constexpr size_t kMaxSchemes = 64;

// The first of these keys that has a value, or else the first.
std::string key_among(const Settings& settings, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return settings.has(key); });
  return found == keys.end() ? *keys.begin() : *found;
}

// The value in lower case. It must be one of `known`, and is the first of them if absent.
std::string choice(const Settings& settings, const std::string& key, const std::vector<std::string>& known) {
  std::string value = settings.has(key) ? lower_case(settings.text(key)) : known.front();
  if (std::ranges::find(known, value) == known.end()) settings.refuse(key, "opsmith reads only " + join(known, ", "));
  return value;
}

void require_unused(const Settings& settings, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (!settings[key].empty() && settings[key] != false) settings.refuse(key, "opsmith does not implement that");
  }
}

int64_t integer_bits(const Settings& settings, const std::string& key, int64_t otherwise) {
  const int64_t bits = settings.count(key, otherwise);
  if (bits != 4 && bits != 8) settings.refuse(key, "opsmith reads only integers of 4 and 8 bits");
  return bits;
}

// The kernels' smallest group must lie within one of the checkpoint's.
void require_whole_groups(const Settings& settings, const std::string& key, const Scheme& scheme) {
  const int64_t smallest = scheme.is_fp8 ? 128 : 32;
  if (scheme.block_columns % smallest == 0) return;
  settings.refuse(key,
                  "opsmith needs a scale for each row, or for a multiple of " + std::to_string(smallest) + " inputs");
}

void read_group_size(const Settings& settings, const std::string& key, Scheme& scheme) {
  scheme.block_columns = settings[key] == -1 ? Scheme::kAll : settings.count(key, scheme.block_columns);
  require_whole_groups(settings, key, scheme);
}

void read_block(const Settings& settings, const std::string& key, Scheme& scheme) {
  nlohmann::json sizes = settings[key];
  // compressed-tensors also writes "128x128".
  if (sizes.is_string()) {
    const std::vector<std::string> pieces = split(settings.text(key), "x");
    sizes = nlohmann::json::array();
    for (const std::string& piece : pieces) sizes.push_back(parse_count(piece).value_or(0));
  }
  const auto is_size = [](const nlohmann::json& size) {
    const double value = size.is_number() ? size.get<double>() : 0;
    return value >= 1 && value <= Scheme::kAll && value == std::floor(value);
  };
  if (!sizes.is_array() || sizes.size() != 2 || !std::all_of(sizes.begin(), sizes.end(), is_size)) {
    settings.refuse(key, "must list a block's rows and columns");
  }
  sizes[0].get_to(scheme.block_rows);
  sizes[1].get_to(scheme.block_columns);
  require_whole_groups(settings, key, scheme);
}

// GPTQ's and AWQ's keys, which GPTQModel's `dynamic` may give again for some modules. Both always store zero points.
std::vector<Scheme> read_grouped(const Settings& settings, Scheme usual) {
  require_unused(settings, {"rotation", "adapter", "is_marlin_format"});
  const auto read = [](const Settings& keys, Scheme scheme) {
    choice(keys, "pack_dtype", {"int32", "torch.int32"});
    const std::string bits = key_among(keys, {"bits", "w_bit", "wbits"});
    scheme.bits = integer_bits(keys, bits, scheme.bits);
    if (scheme.layout == Layout::kAwq && scheme.bits != 4) keys.refuse(bits, "opsmith reads only 4-bit AWQ");
    read_group_size(keys, key_among(keys, {"group_size", "q_group_size"}), scheme);
    scheme.needs_group_indices = scheme.layout == Layout::kGptq && keys.flag("desc_act", scheme.needs_group_indices);
    return scheme;
  };
  usual.bits = 4;
  usual.block_columns = 128;
  usual.has_zero_points = true;
  std::vector<Scheme> schemes = {read(settings, usual)};
  if (!settings.has("dynamic")) return schemes;
  const Settings overrides = settings.object("dynamic");
  for (const auto& [pattern, keys] : overrides.all().items()) {
    if (!pattern.starts_with("-:")) schemes.push_back(read(overrides.object(pattern), schemes.front()));
  }
  return schemes;
}

std::vector<Scheme> read_gptq(const Settings& settings) {
  const std::string format =
      choice(settings, key_among(settings, {"checkpoint_format", "format"}), {"gptq", "gptq_v2"});
  if (settings.has("format") && lower_case(settings.text("format")) != format) {
    settings.refuse("format", "\"checkpoint_format\" is " + shown(format));
  }
  ZeroOffset offset = ZeroOffset::kNone;
  if (format == "gptq") {
    const nlohmann::json& meta = settings["meta"];
    const bool by_word =
        meta.contains("quantizer") && std::any_of(meta["quantizer"].begin(), meta["quantizer"].end(), [](auto& name) {
          return name.is_string() && lower_case(name).starts_with("gptqmodel:");
        });
    offset = by_word ? ZeroOffset::kByWord : ZeroOffset::kByCode;
  }
  return read_grouped(settings, {.layout = Layout::kGptq, .zero_offset = offset});
}

std::vector<Scheme> read_awq(const Settings& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"}) choice(settings, key, {"gemm"});
  if (settings["backend"] == "llm-awq") settings.refuse("backend", "opsmith reads only AutoAWQ's layout");
  return read_grouped(settings, {.layout = Layout::kAwq});
}

std::vector<Scheme> read_fp8(const Settings& settings) {
  choice(settings, "fmt", {"e4m3", "float8_e4m3fn"});
  // GPTQModel's FP8 has the same names, and divides by its scales.
  require_unused(settings, {"weight_scale_semantics"});
  Scheme by_block{.is_fp8 = true, .block_rows = 128, .block_columns = 128};
  if (!settings.has("weight_block_size")) {
    // transformers then assumes these blocks, and vLLM a scale for each tensor or row.
    return {{.is_fp8 = true, .block_rows = Scheme::kAll}, {.is_fp8 = true}, by_block};
  }
  read_block(settings, "weight_block_size", by_block);
  return {by_block};
}

// The `weights` of one of compressed-tensors' groups. The layout is left to the caller.
Scheme read_compressed_weights(const Settings& weights) {
  Scheme scheme{.is_fp8 = choice(weights, "type", {"int", "float"}) == "float"};
  scheme.has_zero_points = !weights.flag("symmetric", true);
  if (scheme.is_fp8 && weights.count("num_bits", 8) != 8) weights.refuse("num_bits", "opsmith reads only floats of 8");
  if (scheme.is_fp8 && scheme.has_zero_points) weights.refuse("symmetric", "opsmith reads only symmetric floats");
  scheme.bits = integer_bits(weights, "num_bits", 8);
  require_unused(weights, {"dynamic"});

  const char* implied = !weights.has("group_size") ? "tensor" : weights["group_size"] == -1 ? "channel" : "group";
  const std::string strategy =
      weights.has("strategy") ? choice(weights, "strategy", {"tensor", "channel", "group", "block"}) : implied;
  if (strategy == "tensor") scheme.block_rows = Scheme::kAll;
  if (strategy == "block") read_block(weights, "block_structure", scheme);
  if (strategy == "group") {
    scheme.block_columns = weights.count("group_size");
    require_whole_groups(weights, "group_size", scheme);
    const nlohmann::json& order = weights["actorder"];
    scheme.needs_group_indices = order == true || order == "group" || order == "dynamic";
  }
  return scheme;
}

std::vector<Scheme> read_compressed_tensors(const Settings& settings) {
  require_unused(settings, {"transform_config"});
  if (settings.has("sparsity_config")) choice(settings.object("sparsity_config"), "format", {"dense"});
  std::vector<Scheme> schemes;
  if (!settings.has("config_groups")) return schemes;
  const Settings groups = settings.object("config_groups");
  for (const auto& [name, keys] : groups.all().items()) {
    const Settings group = groups.object(name);
    if (!group.has("weights")) continue;
    const std::string format = choice(group.has("format") ? group : settings, "format",
                                      {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized"});
    Scheme& scheme = schemes.emplace_back(read_compressed_weights(group.object("weights")));
    scheme.layout = format == "pack-quantized" && !scheme.is_fp8 ? Layout::kWords : Layout::kBytes;
    // Unpacked, four bits take a byte.
    if (scheme.layout == Layout::kBytes) scheme.bits = 8;
  }
  return schemes;
}

std::vector<Scheme> read_method(const Settings& settings) {
  const std::string method = lower_case(settings.text("quant_method"));
  if (method == "awq") return read_awq(settings);
  if (method == "gptq") return read_gptq(settings);
  if (method == "fp8") return read_fp8(settings);
  if (method == "fbgemm_fp8") return {{.is_fp8 = true}};
  if (method == "compressed-tensors" || method == "compressed_tensors") return read_compressed_tensors(settings);
  settings.refuse("quant_method",
                  "opsmith reads only awq, gptq, compressed-tensors, fp8 and fbgemm_fp8\n"
                  "  fix: load the original model, and quantize it with weights=\"int8\" or weights=\"int4\"");
}

}  // namespace

std::vector<Scheme> read_schemes(const Settings& settings) {
  std::vector<Scheme> distinct;
  for (const Scheme& scheme : read_method(settings)) {
    if (std::ranges::find(distinct, scheme) == distinct.end()) distinct.push_back(scheme);
    if (distinct.size() > kMaxSchemes) throw Error("it has more than " + std::to_string(kMaxSchemes) + " schemes");
  }
  return distinct;
}

}  // namespace opsmith::model
