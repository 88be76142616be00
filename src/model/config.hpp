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
};

struct Config {
  const Family* family = nullptr;
  std::vector<LayerConfig> layers;
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  int64_t max_length = 0;    // with learned positions, their number
  std::optional<Rope> rope;  // without them
  std::string activation;    // as the op names it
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
