// config.json, as transformers 4 and 5 write it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/family.hpp"
#include "model/rope.hpp"
#include "model/schemes.hpp"
#include "opsmith/tensor.hpp"

namespace opsmith::model {

struct LayerConfig {
  double scale = 1;    // of attention's scores
  int64_t window = 0;  // 0 for none
  bool has_experts = false;
  int64_t mlp_width = 0;  // beside experts, that of the shared one, or 0
};

struct ExpertsConfig {
  int64_t count = 0;
  int64_t top_k = 0;
  int64_t width = 0;
  bool normalizes = false;
};

// As in Family.
struct Multipliers {
  double table = 1;
  double embeddings = 1;
  double residual = 1;
  double logits = 1;
};

struct Config {
  const Family* family = nullptr;
  bool is_multimodal = false;  // the rest describes its text stack
  std::vector<LayerConfig> layers;
  ExpertsConfig experts;
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  int64_t max_length = 0;          // with learned positions, their number
  std::optional<Rope> rope;        // without them
  std::optional<Rope> local_rope;  // takes its place in layers with a window
  Multipliers multipliers;
  std::optional<double> logit_cap;
  std::string activation;  // as the op names it
  double epsilon = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool ties_head = false;  // to the token table
  std::optional<Type> dtype;
  std::vector<int32_t> eos_tokens;
  std::optional<int64_t> bos_token;            // not checked, as only calibration starts from it
  std::optional<std::vector<Scheme>> schemes;  // of a quantized checkpoint; empty if only its activations are
};

// Throws Error, naming the key, for an unknown architecture, a bad value, or arithmetic that opsmith lacks.
Config parse_config(std::string_view bytes);

// The same for a folder's config.json, with the eos tokens of its generation_config.json if that has any.
Config read_config(const std::filesystem::path& folder);

}  // namespace opsmith::model
